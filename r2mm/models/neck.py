"""SBDet's neck: rows 9 to 24 of the paper's Table 7."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.blocks import GSPPF, R2GCBA3x3, R2NetBlock, TransferBlock
from r2mm.layers.conv import R2GUp
from r2mm.layers.fields import Group
from r2mm.layers.kernels.recompute import recomputed
from r2mm.models.r2net import SIZES, fields_for, look_up


class PathAggregation(nn.Module):
    """Top-down, then bottom-up, over the maps of strides 8, 16 and 32. Subclasses supply the parts.

    Each list of parts is in the order of use; each block takes a resampled map and the map it joins.
    """

    pool: nn.Module
    up: nn.ModuleList
    top_down: nn.ModuleList
    down: nn.ModuleList
    bottom_up: nn.ModuleList
    transfer: nn.ModuleList
    out_channels: list[int]

    def __init__(self, with_cp: bool) -> None:
        super().__init__()
        self.with_cp = with_cp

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

    def __init__(self, size: str = "n", with_cp: bool = False, **options: Any) -> None:
        super().__init__(with_cp)
        spec, group = look_up(SIZES, size), Group(**options)
        self.out_channels = [*spec.widths[2:4], spec.neck_width]
        fine, middle, coarse, last = (fields_for(w, group) for w in (*spec.widths[2:], spec.neck_width))

        def block(first: int, second: int, out: int) -> nn.Module:
            return R2NetBlock((first, second), out, spec.neck_depth, group)

        self.pool = GSPPF(coarse, group)
        self.up = nn.ModuleList([R2GUp(coarse, fine, group), R2GUp(middle, fine, group)])
        self.top_down = nn.ModuleList([block(fine, middle, middle), block(fine, fine, fine)])
        self.down = nn.ModuleList([R2GCBA3x3(fine, fine, 2, group), R2GCBA3x3(middle, middle, 2, group)])
        self.bottom_up = nn.ModuleList([block(fine, middle, middle), block(middle, coarse, last)])
        self.transfer = nn.ModuleList(
            TransferBlock(fields_for(width, group), width, group) for width in self.out_channels
        )
