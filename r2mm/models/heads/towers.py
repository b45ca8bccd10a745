"""The detection heads' towers: YOLOv8's, as in the paper, and an exactly equivariant one."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.blocks import ConvNormAct, R2GCBA3x3
from r2mm.layers.conv import FullGConv, PointwiseGConv
from r2mm.layers.fields import EXACT, OrientationPool
from r2mm.layers.kernels.routes import dense_filter
from r2mm.layers.symmetric import SymmetricConv2d
from r2mm.models.heads.boxes import BINS


def _conv3x3(in_channels: int, out_channels: int) -> nn.Module:
    return ConvNormAct(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), out_channels)


class SBDetHead(nn.Module):
    """Per level, class logits ``(N, classes, H, W)`` and side logits ``(N, 4 * BINS, H, W)``.

    The sides are left, top, right and bottom; each is a distribution over distances, in cells.

    Args:
        class_width: The class towers' channels, which otherwise grow with the classes.
        box_slope: How fast the first side logits fall with distance. At 0, as in YOLOv8, every box starts
            15 cells wide, and short runs spend many of their steps shrinking them.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int] | int,
        strides: Sequence[int] = (8, 16, 32),
        class_width: int | None = None,
        box_slope: float = 0.0,
    ) -> None:
        super().__init__()
        widths = [in_channels] * len(strides) if isinstance(in_channels, int) else list(in_channels)
        if len(widths) != len(strides):
            raise UserError(f"the head has {len(widths)} in_channels but {len(strides)} strides")
        self.num_classes, self.strides = num_classes, tuple(strides)
        box_width = max(4 * BINS, widths[0] // 4)
        class_width = class_width or max(widths[0], min(num_classes, 100))
        self.box_towers = nn.ModuleList(self.box_tower(width, box_width) for width in widths)
        self.class_towers = nn.ModuleList(self.class_tower(width, class_width) for width in widths)
        with torch.no_grad():
            for box, classes, stride in zip(self.box_towers, self.class_towers, strides, strict=True):
                box[-1].bias.view(-1, BINS).copy_(1 - box_slope * torch.arange(BINS))  # type: ignore[index]
                # As if a 640 px image held five objects per level.
                classes[-1].bias.fill_(math.log(5 / num_classes / (640 / stride) ** 2))  # type: ignore[index]

    def box_tower(self, in_channels: int, width: int) -> nn.Sequential:
        return nn.Sequential(_conv3x3(in_channels, width), _conv3x3(width, width), nn.Conv2d(width, 4 * BINS, 1))

    def class_tower(self, in_channels: int, width: int) -> nn.Sequential:
        logits = nn.Conv2d(width, self.num_classes, 1)
        return nn.Sequential(_conv3x3(in_channels, width), _conv3x3(width, width), logits)

    def forward(self, maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if len(maps) != len(self.strides):
            raise UserError(f"the head has strides {self.strides} but the neck gives {len(maps)} maps")
        return (
            [tower(x) for tower, x in zip(self.class_towers, maps, strict=True)],
            [tower(x) for tower, x in zip(self.box_towers, maps, strict=True)],
        )


class SideLogits(PointwiseGConv):
    """One field per bin, whose four orientations are the four sides of a box.

    A counter-clockwise turn takes the left side to the bottom and rolls orientations by one, so orientations
    0 to 3 are left, bottom, right and top. The output is reordered to left, top, right and bottom.
    """

    def __init__(self, in_fields: int) -> None:
        super().__init__(in_fields, BINS, EXACT)
        self.rolls = self.rolls[[0, 3, 2, 1]]
        self.bias = nn.Parameter(torch.zeros(BINS))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, dense_filter(self.weight, self.rolls), self.bias.repeat(4))


class SBDetExactHead(SBDetHead):
    """Reads the neck's maps as fields of order 4. Under a quarter turn, scores keep and sides permute."""

    def box_tower(self, in_channels: int, width: int) -> nn.Sequential:
        fields = width // 4
        convs = [FullGConv(before, fields, group=EXACT) for before in (in_channels // 4, fields)]
        return nn.Sequential(*(ConvNormAct(conv, fields, 4) for conv in convs), SideLogits(fields))

    def class_tower(self, in_channels: int, width: int) -> nn.Sequential:
        return nn.Sequential(
            R2GCBA3x3(in_channels // 4, width, group=EXACT),
            OrientationPool(4),
            ConvNormAct(SymmetricConv2d(width, width, 3, padding=1, bias=False), width),
            nn.Conv2d(width, self.num_classes, 1),
        )
