"""R2Net (rows 0 to 8 of the paper's Table 7), and its timm classifiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from r2mm.checkpoints.files import SHIPPED_WEIGHTS
from r2mm.errors import UserError
from r2mm.layers.blocks import ConvNormAct, R2GCBA3x3, R2Lifting, R2NetBlock, TransferBlock
from r2mm.layers.fields import EXACT, Group, OrientationPool
from r2mm.models.base import STRIDES, StagedClassifier, add_drop_path, build, default_cfg, resolve_strides


@dataclass(frozen=True)
class Size:
    widths: tuple[int, ...]  # fields of the stem and of each stage
    depths: tuple[int, ...]
    neck_width: int  # of the neck's coarsest level; the others have their stage's width
    neck_depth: int


SIZES = {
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


def r2net_trunk(
    size: str, group: Group, in_channels: int = 3, strides: Sequence[int] = STRIDES
) -> tuple[nn.Module, nn.Sequential, list[int]]:
    """The stem, the four stages, and the output channels of all five."""
    spec = look_up(SIZES, size)
    fields = [fields_for(width, group) for width in spec.widths]
    stem = R2Lifting(in_channels, fields[0], strides[0], group)
    stages = nn.Sequential()
    for before, width, depth, stride in zip(fields, fields[1:], spec.depths, strides[1:], strict=False):
        down = R2GCBA3x3(before, width, stride, group)
        stages.append(nn.Sequential(down, R2NetBlock(width, width, depth, group)))
    return stem, stages, [width * group.order for width in fields]


class R2NetClassifier(StagedClassifier):
    """R2Net, a Transfer Block, a 1×1 convolution to 1280 channels, pooling and a linear layer.

    Args:
        exact: Strict, centered filters and pooled orientations: a quarter turn leaves the logits unchanged.
        small_input: Only two stride-2 steps, for 32 px data.
        strides: Those of the stem and the four stages, for full control.
        options: ``equivariance``, ``centered``, ``sigma`` and ``group_order``; see ``Group``.
    """

    def __init__(
        self,
        size: str = "n",
        exact: bool = False,
        small_input: bool = False,
        strides: Sequence[int] | None = None,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        **options: Any,
    ) -> None:
        group = Group(**{**vars(EXACT), **options}) if exact else Group(**options)
        if exact and (group.equivariance, group.centered, group.order) != ("strict", True, 4):
            raise UserError("an exact model needs equivariance='strict', centered=True and group_order=4")
        strides = resolve_strides(strides, small_input)
        stem, stages, channels = r2net_trunk(size, group, in_chans, strides)
        add_drop_path(stages, drop_path_rate)
        width, fields = SIZES[size].widths[-1], channels[-1] // group.order
        transfer = (
            nn.Sequential(R2GCBA3x3(fields, width, group=group), OrientationPool(group.order))
            if exact
            else TransferBlock(fields, width, group)
        )
        final = nn.Sequential(transfer, ConvNormAct(nn.Conv2d(width, 1280, 1, bias=False), 1280))
        super().__init__(stem, stages, final, channels, strides, 1280, in_chans, num_classes, global_pool, drop_rate)


def _mnist_cfg(name: str) -> dict[str, Any]:
    digits = dict(input_size=(1, 28, 28), pool_size=(4, 4), mean=(0.0,), std=(1.0,), num_classes=10)
    return default_cfg("stem.conv", file=str(SHIPPED_WEIGHTS / f"{name}.safetensors"), **digits)


_TRAINED: dict[str, Any] = {name: _mnist_cfg(name) for name in ("r2net_n.mnist", "r2net_n.rotated_mnist")}
# The star keeps the bare name untrained, with timm's usual input and classes.
_UNTRAINED = ["r2net_n.untrained*", "r2net_s", "r2net_m", "r2net_x", *(f"r2net_{size}_exact" for size in SIZES)]
default_cfgs = generate_default_cfgs(_TRAINED | {name: default_cfg("stem.conv") for name in _UNTRAINED})


@register_model
def r2net_n(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_n", pretrained, size="n", **options)


@register_model
def r2net_n_exact(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_n_exact", pretrained, size="n", exact=True, **options)


@register_model
def r2net_s(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_s", pretrained, size="s", **options)


@register_model
def r2net_s_exact(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_s_exact", pretrained, size="s", exact=True, **options)


@register_model
def r2net_m(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_m", pretrained, size="m", **options)


@register_model
def r2net_m_exact(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_m_exact", pretrained, size="m", exact=True, **options)


@register_model
def r2net_x(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_x", pretrained, size="x", **options)


@register_model
def r2net_x_exact(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_x_exact", pretrained, size="x", exact=True, **options)
