"""Fold filters and norms into plain convolutions, for inference."""

import copy
import platform
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.inference.fused_layers import (
    Branches,
    CenteredConv2d,
    FourierConv,
    JoinedFourierConv,
    PackedConv2d,
    SameMaps,
    SiLU,
)
from r2mm.layers.blocks import ConvNormAct, SplitBlock
from r2mm.layers.centering import centered_taps
from r2mm.layers.conv import PointwiseGConv, R2GConv, R2GUp, SpatialGConv
from r2mm.layers.fields import GConcat, OrientationPool
from r2mm.layers.kernels import routes as execution
from r2mm.layers.kernels.routes import Routes
from r2mm.layers.symmetric import SymmetricConv2d
from r2mm.models.heads.oriented import OrientedOutput
from r2mm.models.neck import PathAggregation

Model = TypeVar("Model", bound=nn.Module)


def _conv(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    groups: int = 1,
    kind: Any = nn.Conv2d,
    dilation: Any = 1,
) -> Any:
    geometry = (weight.shape[2:], stride, (weight.shape[2] - 1) // 2, dilation, groups)
    conv = kind(weight.shape[1] * groups, len(weight), *geometry, device="meta")
    conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
    conv.bias = None if bias is None else nn.Parameter(bias)
    return conv


def _spatial(conv: SpatialGConv, weight: Tensor, groups: int) -> nn.Module:
    return _conv(weight, None, conv.stride, groups, CenteredConv2d if conv.centered and conv.stride > 1 else nn.Conv2d)


def _pointwise(conv: PointwiseGConv, routes: Routes) -> list[nn.Module]:
    weight = conv.weight
    if hasattr(conv, "bias"):
        return [_conv(execution.dense_filter(weight, conv.rolls), conv.get_parameter("bias").repeat(4))]
    if not execution.takes_fourier_route(weight, routes):
        return [_conv(execution.dense_filter(weight, conv.rolls), dilation=routes.dilation)]
    return [FourierConv(_conv(execution.fourier_filter(weight), groups=5, dilation=routes.dilation))]


def _plain_layers(conv: nn.Module, routes: Routes) -> list[nn.Module] | None:
    """The plain layers that equal one of our convolutions."""
    if isinstance(conv, SpatialGConv):
        return [_spatial(conv, conv.filter(), conv.groups)]
    if isinstance(conv, PointwiseGConv):
        return _pointwise(conv, routes)
    if isinstance(conv, R2GUp):
        taps = conv.depthwise.filter()
        spread = nn.ConvTranspose2d(len(taps), len(taps), 2, 2, groups=len(taps), bias=False, device="meta")
        spread.weight = nn.Parameter(taps)
        return [*_pointwise(conv.pointwise, routes), spread]
    if isinstance(conv, R2GConv):
        taps, dense = conv.depthwise.filter(), execution.dense_filter(conv.pointwise.weight, conv.pointwise.rolls)
        if dense.shape[1] <= routes.merge_up_to:
            return [_spatial(conv.depthwise, dense * taps, 1)]
        return [*_pointwise(conv.pointwise, routes), _spatial(conv.depthwise, taps, len(taps))]
    if isinstance(conv, SymmetricConv2d):
        return _symmetric(conv)
    if isinstance(conv, OrientedOutput):
        return [_conv(*conv.filter_and_bias())]
    return None


def _symmetric(conv: Any) -> list[nn.Module] | None:
    strided = max(conv.stride) > 1
    if strided and (max(conv.dilation) > 1 or conv.padding_mode != "zeros"):
        return None
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    plain = (CenteredConv2d if strided else nn.Conv2d)(
        conv.in_channels, conv.out_channels, *geometry, padding_mode=conv.padding_mode, device="meta"
    )
    plain.weight, plain.bias = nn.Parameter(conv.filter()), conv.bias
    return [plain]


def _fold_norm(block: ConvNormAct, routes: Routes) -> nn.Sequential:
    convs = block.conv if isinstance(block.conv, nn.Sequential) else [block.conv]
    layers = [layer for conv in convs for layer in _plain_layers(conv, routes) or [conv]]
    bn: Any = block.norm.bn
    scale = bn.weight / (bn.running_var + bn.eps).sqrt()
    shift = bn.bias - bn.running_mean * scale
    last: Any = layers[-1]
    conv: Any = last.conv if (fourier := isinstance(last, FourierConv)) else last
    copies = len(conv.weight) // len(scale)
    conv.weight = nn.Parameter(conv.weight * scale.repeat(copies)[:, None, None, None])
    # What all orientations share is the constant term of the transform.
    conv.bias = nn.Parameter(F.pad(shift, (0, 4 * len(shift))) if fourier else shift.repeat(copies))
    if fourier:
        last.then_silu = True
        return nn.Sequential(*layers)
    return nn.Sequential(*layers, SiLU(inplace=True))


def _channels_by_piece(fields: list[int], order: int) -> list[Tensor]:
    """Where each piece's channels lie in the pieces' concatenation by fields."""
    return [part.flatten() for part in torch.arange(order * sum(fields)).view(order, -1).split(fields, 1)]


def _drop_reordering(block: Any) -> None:
    """Leave a block's splits and concatenations by fields to its Fourier transforms or its dense filters."""
    order = block.split.order
    if isinstance(block.merge[0], FourierConv):
        block.concat, block.merge = JoinedFourierConv(block.merge[0], 1), GConcat(order)
    else:
        conv = block.merge[0]
        pieces = [block.hidden] * (conv.in_channels // order // block.hidden)
        block.merge[0] = _conv(
            conv.weight[:, torch.cat(_channels_by_piece(pieces, order))], conv.bias, dilation=conv.dilation
        )
        block.concat.order = 1
    if isinstance(block.expand[0], FourierConv):
        block.join = JoinedFourierConv(block.expand[0], block.split.chunks)
        block.expand, block.split = SameMaps(), SameMaps()
    else:
        conv = block.expand[0]
        weight = conv.weight[:, torch.cat(_channels_by_piece(list(block.in_fields), order))]
        chunks = _channels_by_piece([block.hidden] * block.split.chunks, order)
        convs = (_conv(weight[rows], conv.bias[rows], dilation=conv.dilation) for rows in chunks)
        block.split = Branches(nn.Sequential(part, SiLU(inplace=True)) for part in convs)
        block.join.order, block.expand = 1, nn.Identity()


def _pool_by_filter(tower: nn.Sequential) -> None:
    """Make an ``OrientationPool`` part of the 1×1 convolution after it."""
    for index in reversed(range(len(tower) - 1)):
        pool, conv = tower[index], tower[index + 1]
        if isinstance(pool, OrientationPool) and type(conv) is nn.Conv2d and conv.weight.shape[2:] == (1, 1):
            tower[index + 1] = _conv(conv.weight.repeat(1, pool.order, 1, 1) / pool.order, conv.bias)
            del tower[index]


def _fused(module: nn.Module, routes: Routes) -> nn.Module:
    if isinstance(module, ConvNormAct):
        return _fold_norm(module, routes)
    if layers := _plain_layers(module, routes):
        return layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    unfused_block = isinstance(module, SplitBlock) and isinstance(module.merge, ConvNormAct)
    for name, child in module.named_children():
        setattr(module, name, _fused(child, routes))
    if unfused_block:
        _drop_reordering(module)
    if routes.pool_by_filter and isinstance(module, nn.Sequential):
        _pool_by_filter(module)
    return module


@torch.no_grad()
def assume_even_sides(fused: nn.Module, odd_depthwise: bool = False) -> None:
    """Fix each centred filter, which is right for inputs in multiples of 32."""
    for parent in list(fused.modules()):
        for name, conv in parent.named_children():
            if isinstance(conv, CenteredConv2d) and conv.stride in ((2, 2), (4, 4)):
                weight, padding = centered_taps(conv.weight, [32, 32], conv.stride[0], list(map(int, conv.padding)))
                extra = int(odd_depthwise and conv.groups > 1 and weight.shape[2:] == (4, 4))
                plain = _conv(F.pad(weight, (extra, 0, extra, 0)), conv.bias, conv.stride[0], conv.groups)
                plain.padding = tuple(side + extra for side in padding)
                setattr(parent, name, plain)


@torch.no_grad()
def assume_sides_of(fused: nn.Module, example: Tensor) -> None:
    """Fix each centred filter, which is right for inputs of this size alone."""

    def fix(conv: Any, inputs: tuple, _: Tensor) -> None:
        conv.weight = nn.Parameter(conv.filter_for(inputs[0]), requires_grad=False)
        conv.kernel_size, conv.__class__ = tuple(conv.weight.shape[2:]), nn.Conv2d

    hooks = [conv.register_forward_hook(fix) for conv in fused.modules() if isinstance(conv, CenteredConv2d)]
    fused(example)
    for hook in hooks:
        hook.remove()


def pack_filters(fused: nn.Module) -> None:
    """For a model whose weights nothing will change. It was timed on x86 only."""
    private = "_reorder_convolution_weight", "_convolution_pointwise"
    if platform.machine() not in ("x86_64", "AMD64") or not all(hasattr(torch.ops.mkldnn, name) for name in private):
        return
    for conv in fused.modules():
        if type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            conv.__class__ = PackedConv2d


@torch.no_grad()
def fuse(model: Model, routes: Routes | None = None) -> Model:
    """A copy of ``model`` for inference, with the same outputs as its eval mode and no filters to build.

    It works on any module that contains r2mm's layers, and leaves the rest as it is. The copy runs anywhere,
    and is fastest on the kind of device that ``model`` was on.
    """
    routes = routes or execution.routes_for(next(model.parameters()))
    fused: Any = _fused(copy.deepcopy(model).eval(), routes)
    if any(isinstance(module, PathAggregation) for module in fused.modules()):  # it takes no other sizes
        assume_even_sides(fused, routes.odd_depthwise)
    return fused.eval().requires_grad_(False)
