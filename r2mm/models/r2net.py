"""R2Net's trunk: rows 0 to 8 of the paper's Table 7."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from r2mm.errors import UserError
from r2mm.layers.blocks import LightDown, R2GCBA3x3, R2Lifting, R2NetBlock, Residual
from r2mm.layers.fields import Group

STRIDES: tuple[int, ...] = (2, 2, 2, 2, 2)


@dataclass(frozen=True)
class Size:
    widths: tuple[int, ...]  # fields of the stem and of each stage
    depths: tuple[int, ...]  # of each stage's block; 0 leaves it out
    neck_width: int  # of the neck's coarsest level; the others have their stage's width
    neck_depth: int
    strides: tuple[int, ...] = STRIDES  # of the stem and of each stage
    light: bool = False  # LightDown takes the strides, there are no Transfer Blocks, and the head is separable

    @property
    def down(self) -> type[LightDown | R2GCBA3x3]:
        return LightDown if self.light else R2GCBA3x3


SIZES = {
    # Not in the paper. Its stem goes straight to stride 4, as the largest maps cost a CPU the most.
    "t": Size((8, 16, 32, 48, 64), (0, 2, 2, 1), 96, 1, strides=(4, 1, 2, 2, 2), light=True),
    "n": Size((16, 32, 64, 128, 128), (1, 2, 2, 1), 256, 1),
    "s": Size((32, 64, 128, 256, 256), (1, 2, 2, 1), 512, 1),
    "m": Size((48, 96, 192, 384, 384), (2, 4, 4, 2), 576, 2),
    "x": Size((96, 192, 384, 768, 768), (3, 6, 6, 3), 768, 3),
}


def look_up(sizes: dict[str, Size], size: str) -> Size:
    if size not in sizes:
        raise UserError(f"size must be one of {', '.join(sizes)}, not {size!r}")
    return sizes[size]


def fields_for(width: int, group: Group) -> int:
    """A plain network has twice the width, which keeps the number of pointwise weights."""
    return 2 * width if group.order == 1 else width


def add_drop_path(stages: nn.Module, rate: float) -> None:
    """Drop residual branches at random, more often with depth, up to ``rate``."""
    residuals = [module for module in stages.modules() if isinstance(module, Residual)]
    for residual, share in zip(residuals, torch.linspace(0, 1, len(residuals), device="cpu"), strict=True):
        if rate * share > 0:
            from timm.layers import DropPath

            residual.append(DropPath(rate * float(share)))


def r2net_trunk(
    size: str, group: Group, in_channels: int = 3, strides: Sequence[int] | None = None
) -> tuple[nn.Module, nn.Sequential, list[int]]:
    """The stem, the four stages, and the output channels of all five."""
    spec = look_up(SIZES, size)
    fields = [fields_for(width, group) for width in spec.widths]
    strides = strides or spec.strides
    stem = R2Lifting(in_channels, fields[0], strides[0], group, kernel_size=spec.strides[0] + 1)
    stages = nn.Sequential()
    for before, width, depth, stride in zip(fields, fields[1:], spec.depths, strides[1:], strict=False):
        stages.append(stage := nn.Sequential(spec.down(before, width, stride, group)))
        if depth:
            stage.append(R2NetBlock(width, width, depth, group))
    return stem, stages, [width * group.order for width in fields]
