"""The detection heads' towers: YOLOv8's, as in the paper, and an exactly equivariant one."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.blocks import ConvNormAct, R2GCBA3x3
from r2mm.layers.conv import FullGConv, PointwiseGConv, R2GConv
from r2mm.layers.fields import EXACT, PLAIN, OrientationPool
from r2mm.layers.kernels.routes import dense_filter
from r2mm.layers.symmetric import SymmetricConv2d
from r2mm.models.heads.base import DenseHead
from r2mm.models.heads.boxes import BoxCoder
from r2mm.models.heads.upright import BINS, UprightCoder


class SBDetHead(DenseHead):
    """Plain convolutions, and upright boxes."""

    BOX_TYPE: ClassVar[str] = "upright"
    CODER: ClassVar[BoxCoder] = UprightCoder()
    group, exact = PLAIN, False

    def layer(self, in_channels: int, width: int) -> nn.Module:
        if self.light:
            return R2GCBA3x3(in_channels, width, group=PLAIN)
        return ConvNormAct(nn.Conv2d(in_channels, width, 3, padding=1, bias=False), width)

    def box_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        return [self.layer(in_channels, width), self.layer(width, width)]

    def class_tower(self, in_channels: int, width: int) -> nn.Sequential:
        logits = nn.Conv2d(width, self.num_classes, 1)
        return nn.Sequential(self.layer(in_channels, width), self.layer(width, width), logits)

    def box_output(self, width: int) -> nn.Module:
        return nn.Conv2d(width, 4 * BINS, 1)

    def start_boxes(self, output: Any, slope: float) -> None:
        output.bias.view(-1, BINS).copy_(1 - slope * torch.arange(BINS))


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

    group, exact = EXACT, True

    @classmethod
    def following(cls, before: Any) -> dict[str, Any]:
        if getattr(before, "group", EXACT).order != 4:
            raise UserError(f"{cls.__name__} needs group convolutions with group_order=4")
        return super().following(before)

    def layer(self, in_channels: int, width: int) -> nn.Module:
        conv = (R2GConv if self.light else FullGConv)(in_channels // 4, width // 4, group=EXACT)
        return ConvNormAct(conv, width // 4, 4)

    def box_output(self, width: int) -> nn.Module:
        return SideLogits(width // 4)

    def class_tower(self, in_channels: int, width: int) -> nn.Sequential:
        tower = nn.Sequential(R2GCBA3x3(in_channels // 4, width, group=EXACT), OrientationPool(4))
        if not self.light:
            tower.append(ConvNormAct(SymmetricConv2d(width, width, 3, padding=1, bias=False), width))
        return tower.append(nn.Conv2d(width, self.num_classes, 1))
