"""SBDet's neck: rows 9 to 24 of the paper's Table 7."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.blocks import GSPPF, R2NetBlock, TransferBlock
from r2mm.layers.conv import R2GUp
from r2mm.layers.fields import PLAIN, Group
from r2mm.layers.kernels.recompute import recomputed
from r2mm.models.parts import Part, stated
from r2mm.models.r2net import SIZES, fields_for, look_up


class PathAggregation(Part):
    """Top-down, then bottom-up, over three maps whose strides double. Subclasses supply the parts.

    Each list of parts is in the order of use; each block takes a resampled map and the map it joins.
    """

    pool: nn.Module
    up: nn.ModuleList
    top_down: nn.ModuleList
    down: nn.ModuleList
    bottom_up: nn.ModuleList
    transfer: nn.ModuleList

    def __init__(self, size: str, strides: Sequence[int], with_cp: bool, options: dict[str, Any]) -> None:
        super().__init__()
        if unknown := sorted(set(options) - set(vars(Group()))):
            raise UserError(f"{type(self).__name__} takes no {', '.join(unknown)}")
        if list(strides) != [strides[0] * 2**level for level in range(3)]:
            raise UserError(
                f"{type(self).__name__} takes 3 maps whose strides double, not strides {tuple(strides)}: "
                "change the backbone's out_indices"
            )
        self.size, self.strides, self.group, self.with_cp = size, tuple(strides), Group(**options), with_cp
        self.exact, self.replayable = self.group.exact, not with_cp

    @classmethod
    def following(cls, before: Any) -> dict[str, Any]:
        known = stated(before, size="size", in_channels="out_channels", strides="strides", with_cp="with_cp")
        return known | vars(getattr(before, "group", PLAIN))

    def rows(self) -> dict[int, nn.Module]:
        """By their row in Table 7. Concatenations are inside the blocks after them."""
        rows = {9: self.pool, **dict(enumerate(self.transfer, 22))}
        for i in range(2):
            rows |= {10 + 3 * i: self.up[i], 12 + 3 * i: self.top_down[i]}
            rows |= {16 + 3 * i: self.down[i], 18 + 3 * i: self.bottom_up[i]}
        return rows

    def _run(self, part: nn.Module, *maps: Tensor) -> Tensor:
        return recomputed(part, *maps) if self.with_cp else part(*maps)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(maps) != 3:
            raise UserError(f"the neck takes 3 maps, not {len(maps)}: give the backbone out_indices=(1, 2, 3)")
        fine, middle, coarse = maps
        if fine.shape[2] != 4 * coarse.shape[2] or fine.shape[3] != 4 * coarse.shape[3]:
            raise UserError("the input's height and width must be multiples of 32: set pad_size_divisor=32")
        coarse = self._run(self.pool, coarse)
        middle = self._run(self.top_down[0], self.up[0](coarse), middle)
        fine = self._run(self.top_down[1], self.up[1](middle), fine)
        middle = self._run(self.bottom_up[0], self._run(self.down[0], fine), middle)
        coarse = self._run(self.bottom_up[1], self._run(self.down[1], middle), coarse)
        return tuple(transfer(x) for transfer, x in zip(self.transfer, (fine, middle, coarse), strict=True))


class SBDetNeck(PathAggregation):
    """Takes the last three stages of an R2Net of the same size and options, and gives plain channels."""

    def __init__(
        self,
        size: str = "n",
        with_cp: bool = False,
        in_channels: Sequence[int] | None = None,
        strides: Sequence[int] = (8, 16, 32),
        **options: Any,
    ) -> None:
        super().__init__(size, strides, with_cp, options)
        spec, group = look_up(SIZES, size), self.group
        self.light = spec.light
        fine, middle, coarse, last = (fields_for(w, group) for w in (*spec.widths[2:], spec.neck_width))
        if in_channels and list(in_channels) != [group.order * width for width in (fine, middle, coarse)]:
            raise UserError(
                f"SBDetNeck takes the last three stages of an R2Net of size {size!r}, not maps of "
                f"{list(in_channels)} channels: use YOLOv8Neck or an FPN"
            )

        def block(first: int, second: int, out: int) -> nn.Module:
            return R2NetBlock((first, second), out, spec.neck_depth, group)

        self.pool = GSPPF(coarse, group)
        self.up = nn.ModuleList([R2GUp(coarse, fine, group), R2GUp(middle, fine, group)])
        self.top_down = nn.ModuleList([block(fine, middle, middle), block(fine, fine, fine)])
        self.down = nn.ModuleList([spec.down(fine, fine, 2, group), spec.down(middle, middle, 2, group)])
        self.bottom_up = nn.ModuleList([block(fine, middle, middle), block(middle, coarse, last)])
        if spec.light:
            self.out_channels = [group.order * fields for fields in (fine, middle, last)]
            self.transfer = nn.ModuleList(nn.Identity() for _ in self.out_channels)
        else:
            self.out_channels = [*spec.widths[2:4], spec.neck_width]
            self.transfer = nn.ModuleList(
                TransferBlock(fields_for(width, group), width, group) for width in self.out_channels
            )

    @classmethod
    def following(cls, before: Any) -> dict[str, Any]:
        if not hasattr(before, "group"):
            raise UserError(f"SBDetNeck works on fields, which {type(before).__name__} does not give: use an FPN")
        return super().following(before)
