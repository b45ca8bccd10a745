"""A residual classifier whose only spatial layers are symmetric convolutions, so that it is invariant."""

from collections.abc import Sequence
from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from r2mm.layers.blocks import ConvNormAct, Residual
from r2mm.layers.symmetric import SymmetricConv2d
from r2mm.models.classifiers.base import StagedClassifier, build, default_cfg, resolve_strides
from r2mm.models.r2net import add_drop_path

WIDTHS = (24, 32, 64, 96, 128)  # of the stem and of each stage
DEPTHS = (1, 2, 2, 1)
NUM_FEATURES = 256
KERNEL_SIZE = 5  # the smallest odd filter that can be symmetric under turns and not under flips
# A small map is mostly padding to such a filter, so each layer gains on inputs larger than those it was
# trained on. Residual branches that start small keep those gains from compounding.
BRANCH_SCALE = 0.02


class SymNet(StagedClassifier):
    """A stem and four stages, each a strided convolution and residual bottlenecks, then a 1×1 convolution.

    Args:
        symmetry: The turns or flips that leave the logits unchanged, at any size; see ``SymmetricConv2d``.
        small_input: Only two stride-2 steps, for 32 px data.
        strides: Those of the stem and the four stages, for full control.
    """

    def __init__(
        self,
        symmetry: str = "rot90",
        small_input: bool = False,
        strides: Sequence[int] | None = None,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        def layer(before: int, width: int, stride: int = 1) -> ConvNormAct:
            padding = KERNEL_SIZE // 2
            conv = SymmetricConv2d(before, width, KERNEL_SIZE, stride, padding, bias=False, symmetry=symmetry)
            return ConvNormAct(conv, width)

        def bottleneck(width: int) -> Residual:
            last = layer(width // 2, width)
            nn.init.constant_(last.norm.bn.weight, BRANCH_SCALE)
            return Residual(layer(width, width // 2), last)

        strides = resolve_strides(strides, small_input)
        stem = layer(in_chans, WIDTHS[0], strides[0])
        stages = nn.Sequential()
        for before, width, depth, stride in zip(WIDTHS, WIDTHS[1:], DEPTHS, strides[1:], strict=False):
            blocks = [bottleneck(width) for _ in range(depth)]
            stages.append(nn.Sequential(layer(before, width, stride), *blocks))
        add_drop_path(stages, drop_path_rate)
        final = ConvNormAct(nn.Conv2d(WIDTHS[-1], NUM_FEATURES, 1, bias=False), NUM_FEATURES)
        super().__init__(
            stem, stages, final, WIDTHS, strides, NUM_FEATURES, in_chans, num_classes, global_pool, drop_rate
        )
        self.exact = symmetry in ("rot90", "all")


default_cfgs = generate_default_cfgs({"symnet_n": default_cfg("stem.conv")})


@register_model
def symnet_n(pretrained: bool = False, **options: Any) -> nn.Module:
    return build(SymNet, "symnet_n", pretrained, **options)
