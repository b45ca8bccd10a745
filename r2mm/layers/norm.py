"""Batch norm per field, then SiLU, keeping one tensor for the backward pass where the pair would keep two."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from r2mm.layers.fields import from_fields, to_fields
from r2mm.layers.kernels.backends import cpu_kernels_for, has_triton


class _NormSiLU(torch.autograd.Function):
    """Rebuilds the norm's output in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        count = x.numel() // x.shape[1]
        learns = count > 1  # one value per field has no unbiased variance to learn from
        if kernels := cpu_kernels_for([x]):
            mean, var = kernels.moments(x)
            if learns:  # unseen by autograd, as in torch's own norm
                norm.running_mean.data.lerp_(mean, norm.momentum)
                norm.running_var.data.lerp_(var * (count / (count - 1)), norm.momentum)
            inv_std = (var + norm.eps).rsqrt_()
            y = kernels.norm_silu(x, weight, bias, mean, inv_std)
        else:
            means, variances = (norm.running_mean, norm.running_var) if learns else (None, None)
            y, mean, inv_std = torch.native_batch_norm(x, weight, bias, means, variances, True, norm.momentum, norm.eps)
            F.silu(y, inplace=True)
        ctx.save_for_backward(x, weight, bias, mean, inv_std)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, inv_std = ctx.saved_tensors
        if kernels := cpu_kernels_for([x, grad]):
            return *kernels.norm_silu_grads(grad, x, weight, bias, mean, inv_std), None
        y = torch.native_batch_norm(x, weight, bias, mean, inv_std**-2, False, 0.0, 0.0)[0]
        torch.ops.aten.silu_backward(grad, y, grad_input=y)
        grads = torch.ops.aten.native_batch_norm_backward(
            y, x, weight, None, None, mean, inv_std, True, 0.0, [True, True, True]
        )
        return *grads, None


def norm_silu(x: Tensor, norm: Any) -> Tensor:
    learning = type(norm) is nn.BatchNorm2d and norm.training and norm.track_running_stats
    if not learning or norm.momentum is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return F.silu(norm(x))
    if x.shape[1] != norm.num_features:
        raise ValueError(f"a norm of {norm.num_features} fields was given {x.shape[1]}")
    norm.num_batches_tracked += 1
    if x.is_cuda and x.dtype != torch.float64 and has_triton():
        from r2mm.layers.kernels.norm_triton import TritonNormSiLU

        return TritonNormSiLU.apply(x, norm.weight, norm.bias, norm)
    return _NormSiLU.apply(x, norm.weight, norm.bias, norm)


torch.fx.wrap("norm_silu")


class NormAct(nn.Module):
    """Batch norm whose statistics, scale and shift are shared by a field's orientations, then SiLU."""

    def __init__(self, fields: int, order: int) -> None:
        super().__init__()
        self.order = order
        # Contained, not inherited from: the conversion to SyncBatchNorm replaces subclasses.
        self.bn = nn.BatchNorm2d(fields, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        # In the free view (N, c, H, W * order), orientations are just more pixels.
        x = to_fields(x, self.order).flatten(2, 3).permute(0, 3, 1, 2)
        if torch.jit.is_scripting():  # noqa: SIM108  (TorchScript skips only a statement)
            x = F.silu(self.bn(x))
        else:
            x = norm_silu(x, self.bn)
        return from_fields(x.permute(0, 2, 3, 1).unflatten(2, [-1, self.order]))
