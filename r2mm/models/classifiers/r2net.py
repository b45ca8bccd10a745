"""R2Net as timm's classifiers."""

from collections.abc import Sequence
from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from r2mm.checkpoints.files import SHIPPED_WEIGHTS
from r2mm.errors import UserError
from r2mm.layers.blocks import ConvNormAct, R2GCBA3x3, TransferBlock
from r2mm.layers.fields import EXACT, Group, OrientationPool
from r2mm.models.classifiers.base import StagedClassifier, build, default_cfg, resolve_strides
from r2mm.models.r2net import SIZES, add_drop_path, look_up, r2net_trunk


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
        if exact and not group.exact:
            raise UserError("an exact model needs equivariance='strict', centered=True and group_order=4")
        spec = look_up(SIZES, size)
        strides = resolve_strides(strides, small_input, spec.strides)
        stem, stages, channels = r2net_trunk(size, group, in_chans, strides)
        add_drop_path(stages, drop_path_rate)
        width, fields = spec.widths[-1], channels[-1] // group.order
        transfer = (
            nn.Sequential(R2GCBA3x3(fields, width, group=group), OrientationPool(group.order))
            if exact
            else TransferBlock(fields, width, group)
        )
        final = nn.Sequential(transfer, ConvNormAct(nn.Conv2d(width, 1280, 1, bias=False), 1280))
        super().__init__(stem, stages, final, channels, strides, 1280, in_chans, num_classes, global_pool, drop_rate)
        self.exact, self.usual_strides = exact, spec.strides


def _mnist_cfg(name: str) -> dict[str, Any]:
    digits = dict(input_size=(1, 28, 28), pool_size=(4, 4), mean=(0.0,), std=(1.0,), num_classes=10)
    return default_cfg("stem.conv", file=str(SHIPPED_WEIGHTS / f"{name}.safetensors"), **digits)


_TRAINED: dict[str, Any] = {name: _mnist_cfg(name) for name in ("r2net_n.mnist", "r2net_n.rotated_mnist")}
# The star keeps the bare name untrained, with timm's usual input and classes.
_UNTRAINED = ["r2net_n.untrained*", "r2net_s", "r2net_m", "r2net_x", *(f"r2net_{size}_exact" for size in SIZES)]
default_cfgs = generate_default_cfgs(_TRAINED | {name: default_cfg("stem.conv") for name in _UNTRAINED})


@register_model
def r2net_t_exact(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(R2NetClassifier, "r2net_t_exact", pretrained, size="t", exact=True, **options)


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
