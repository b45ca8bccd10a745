"""Batch norm per field, then SiLU, keeping one tensor for the backward pass where the pair would keep two."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from r2mm.layers.fields import from_fields, to_fields
from r2mm.layers.kernels.backends import cpu_kernels_for, has_triton


def _as_pixels(x: Tensor, order: int) -> Tensor:
    """In the free view (N, c, H, W * order), orientations are just more pixels."""
    return to_fields(x, order).flatten(2, 3).permute(0, 3, 1, 2)


def _as_fields(x: Tensor, order: int) -> Tensor:
    return from_fields(x.permute(0, 2, 3, 1).unflatten(2, [-1, order]))


class _NormSiLU(torch.autograd.Function):
    """Rebuilds the norm's output in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, order: int) -> Tensor:
        if kernels := cpu_kernels_for([x]):
            y, statistics = kernels.norm_silu(x, weight, bias, norm)
        else:
            # One value per field has no unbiased variance to learn from.
            mean, var = (norm.running_mean, norm.running_var) if x.numel() > len(weight) else (None, None)
            pixels = _as_pixels(x, order)
            y, *both = torch.native_batch_norm(pixels, weight, bias, mean, var, True, norm.momentum, norm.eps)
            # Detached, or autograd would forbid changing this view in place.
            y, statistics = _as_fields(F.silu(y, inplace=True), order).detach(), torch.stack(both)
        ctx.order = order
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        if kernels := cpu_kernels_for([x, grad]):
            return *kernels.norm_silu_grads(grad, x, weight, bias, statistics), None, None
        x, (mean, inv_std) = _as_pixels(x, ctx.order), statistics
        y = torch.native_batch_norm(x, weight, bias, mean, inv_std**-2, False, 0.0, 0.0)[0]
        torch.ops.aten.silu_backward(_as_pixels(grad, ctx.order), y, grad_input=y)
        of_x, *others = torch.ops.aten.native_batch_norm_backward(
            y, x, weight, None, None, mean, inv_std, True, 0.0, [True, True, True]
        )
        return _as_fields(of_x, ctx.order), *others, None, None


def norm_silu(x: Tensor, norm: Any, order: int) -> Tensor:
    learning = type(norm) is nn.BatchNorm2d and norm.training and norm.track_running_stats
    if not learning or norm.momentum is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _as_fields(F.silu(norm(_as_pixels(x, order))), order)
    if x.shape[1] != norm.num_features * order:
        raise ValueError(f"a norm of {norm.num_features} fields was given {x.shape[1] / order:g}")
    norm.num_batches_tracked.add_(1)
    if x.is_cuda and x.dtype != torch.float64 and has_triton():
        from r2mm.layers.kernels.norm_triton import TritonNormSiLU

        return _as_fields(TritonNormSiLU.apply(_as_pixels(x, order), norm.weight, norm.bias, norm), order)
    return _NormSiLU.apply(x, norm.weight, norm.bias, norm, order)


torch.fx.wrap("norm_silu")


class NormAct(nn.Module):
    """Batch norm whose statistics, scale and shift are shared by a field's orientations, then SiLU."""

    def __init__(self, fields: int, order: int) -> None:
        super().__init__()
        self.order = order
        # Contained, not inherited from: the conversion to SyncBatchNorm replaces subclasses.
        self.bn = nn.BatchNorm2d(fields, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _as_fields(F.silu(self.bn(_as_pixels(x, self.order))), self.order)
        else:  # TorchScript skips only a branch
            return norm_silu(x, self.bn, self.order)
