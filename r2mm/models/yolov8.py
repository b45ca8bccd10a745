"""YOLOv8's backbone and neck on our layers: the plain baseline, and its equivariant forms in the ablations.

The equivariant forms use full group convolutions at half the widths, which keeps the number of weights.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from r2mm.layers.blocks import ConvNormAct, R2GCBA1x1, R2Lifting, Residual, SplitBlock, max_pool
from r2mm.layers.conv import FullGConv
from r2mm.layers.fields import GConcat, Group
from r2mm.models.backbone import R2Net
from r2mm.models.neck import PathAggregation
from r2mm.models.r2net import Size, look_up

SIZES = {
    "n": Size((16, 32, 64, 128, 256), (1, 2, 2, 1), 256, 1),
    "s": Size((32, 64, 128, 256, 512), (1, 2, 2, 1), 512, 1),
    "m": Size((48, 96, 192, 384, 576), (2, 4, 4, 2), 576, 2),
}


def _fields(size: str, group: Group) -> list[int]:
    return [width if group.order == 1 else width // 2 for width in look_up(SIZES, size).widths]


def _conv3x3(in_fields: int, out_fields: int, stride: int, group: Group) -> nn.Module:
    return ConvNormAct(FullGConv(in_fields, out_fields, 3, stride, group), out_fields, group.order)


class C2f(SplitBlock):
    """Two chunks, and a chain of bottlenecks on the second; every output along the chain is kept."""

    def __init__(self, in_fields: tuple[int, ...], out_fields: int, depth: int, group: Group) -> None:
        hidden = out_fields // 2
        super().__init__(in_fields, out_fields, hidden, 2, depth + 2, group)
        chain = Residual if len(in_fields) == 1 else nn.Sequential  # the neck's have no shortcut
        self.bottlenecks.extend(
            chain(_conv3x3(hidden, hidden, 1, group), _conv3x3(hidden, hidden, 1, group)) for _ in range(depth)
        )

    def branches(self, chunks: list[Tensor]) -> list[Tensor]:
        for bottleneck in self.bottlenecks:
            chunks = [*chunks, bottleneck(chunks[-1])]
        return chunks


class SPPF(nn.Module):
    def __init__(self, in_fields: int, fields: int, group: Group) -> None:
        super().__init__()
        self.reduce = R2GCBA1x1(in_fields, fields // 2, group)
        self.concat = GConcat(group.order)
        self.merge = R2GCBA1x1(2 * fields, fields, group)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.reduce(x)]
        for _ in range(3):
            maps.append(max_pool(maps[-1], 5))
        return self.merge(self.concat(maps))


def yolov8_trunk(size: str, group: Group, in_channels: int = 3) -> tuple[nn.Module, nn.Sequential, list[int]]:
    fields = _fields(size, group)
    stages = nn.Sequential()
    for before, width, depth in zip(fields, fields[1:], SIZES[size].depths, strict=False):
        stages.append(nn.Sequential(_conv3x3(before, width, 2, group), C2f((width,), width, depth, group)))
    return R2Lifting(in_channels, fields[0], 2, group), stages, [width * group.order for width in fields]


class YOLOv8Backbone(R2Net):
    """Takes R2Net's arguments; ``equivariance='none'`` is the published network."""

    trunk: ClassVar[Any] = staticmethod(yolov8_trunk)


class YOLOv8Neck(PathAggregation):
    """Takes any backbone's three maps, whose widths are ``in_channels``."""

    def __init__(
        self,
        size: str = "n",
        with_cp: bool = False,
        in_channels: Sequence[int] | None = None,
        strides: Sequence[int] = (8, 16, 32),
        **options: Any,
    ) -> None:
        super().__init__(size, strides, with_cp, options)
        group = self.group
        fine, middle, coarse = fields = _fields(size, group)[2:]
        given = [width // group.order for width in in_channels] if in_channels else fields
        self.out_channels, depth = list(SIZES[size].widths[2:]), SIZES[size].neck_depth
        self.pool = SPPF(given[2], coarse, group)
        self.up = nn.ModuleList(nn.Upsample(scale_factor=2) for _ in range(2))
        self.top_down = nn.ModuleList(
            [C2f((coarse, given[1]), middle, depth, group), C2f((middle, given[0]), fine, depth, group)]
        )
        self.down = nn.ModuleList(_conv3x3(width, width, 2, group) for width in (fine, middle))
        self.bottom_up = nn.ModuleList(
            [C2f((fine, middle), middle, depth, group), C2f((middle, coarse), coarse, depth, group)]
        )
        self.transfer = nn.ModuleList(
            nn.Identity() if group.order == 1 else R2GCBA1x1(width, channels // group.order, group)
            for width, channels in zip(fields, self.out_channels, strict=True)
        )
