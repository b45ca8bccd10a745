"""How group convolutions are executed. Each route computes the same function; ``conv`` defines which.

Routes are chosen from the device, its threads and the widths, never by timing, so a run repeats bit for bit.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from r2mm.layers.centering import centered_taps
from r2mm.layers.fields import from_fields, to_fields
from r2mm.layers.kernels.backends import SUITS_CPU_KERNELS, cpu_kernels_for
from r2mm.layers.kernels.fourier import FOURIER_INPUT, FOURIER_OUTPUT, FOURIER_WEIGHT
from r2mm.layers.kernels.recompute import recomputed


@dataclass(frozen=True)
class Routes:
    """Where the rewrites pay on one kind of hardware.

    Attributes:
        merge_up_to: Input channels up to which a pointwise and a depthwise filter run as one dense filter.
        fourier_from: The ``c_in * c_out / (c_in + c_out)`` from which the Fourier route saves more in
            products than its two extra passes over memory cost.
        odd_depthwise: Pad a fused 4×4 depthwise filter to 5×5, for which cuDNN has a fast kernel.
        dilation: Of 1×1 filters, which it leaves as they are. On one thread, torch runs only dilated ones in oneDNN.
        pool_by_filter: Fold a mean over orientations into the next filter, where it would need another layout.
    """

    merge_up_to: int = 0
    fourier_from: float = float("inf")
    odd_depthwise: bool = False
    dilation: int = 1
    pool_by_filter: bool = False


# Each was timed: on CPUs with AVX2, and on an H100.
ROUTES = {
    "cpu": Routes(fourier_from=6),
    "cpu without our kernels": Routes(fourier_from=16),
    "onnx": Routes(fourier_from=45, pool_by_filter=True),
    "cuda": Routes(merge_up_to=128, odd_depthwise=True),
}


def routes_for(x: Tensor) -> Routes:
    """The routes for tensors like ``x`` under the current autocast."""
    if x.device.type != "cpu":
        return ROUTES.get(x.device.type, Routes())
    if x.itemsize == 2 or torch.is_autocast_enabled("cpu"):
        return Routes()  # the CPU kernels, which make the Fourier route pay, are float32's
    routes = ROUTES["cpu" if SUITS_CPU_KERNELS else "cpu without our kernels"]
    eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if eager and x.dtype == torch.float32 and torch.get_num_threads() == 1 and torch.backends.mkldnn.is_available():
        return replace(routes, dilation=2)
    return routes


def takes_fourier_route(weight: Tensor, routes: Routes) -> bool:
    out_fields, in_fields, order = weight.shape
    return order == 4 and in_fields * out_fields >= routes.fourier_from * (in_fields + out_fields)


def fourier_filter(weight: Tensor) -> Tensor:
    """The ``(5 * c_out, c_in, 1, 1)`` filter, in five groups, of a ``(c_out, c_in, 4)`` pointwise weight."""
    spectrum = weight.new_tensor(FOURIER_WEIGHT) / 4 @ weight.flatten(0, 1).T
    return spectrum.view(-1, weight.shape[1], 1, 1)


def mix_orientations(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply the orientations of every field and pixel by ``matrix``."""
    fields = to_fields(x, matrix.shape[1])
    pixels = fields.flatten(0, 2)
    mixed = torch.bmm(matrix.expand(pixels.shape[0], -1, -1), pixels)
    return from_fields(mixed.unflatten(0, fields.shape[:3]))


def _by_product(x: Tensor) -> Tensor:
    return to_fields(x, 5).flatten(0, 2).transpose(0, 1)


class _FourierConv(torch.autograd.Function):
    """By a ``fourier_filter``. Its weight gradient is a ``bmm``, for which oneDNN would take twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = dict(groups=5, dilation=dilation)
        if kernels := cpu_kernels_for([x, weight]):
            return kernels.pointwise([x], weight)[0]
        products = F.conv2d(mix_orientations(x, x.new_tensor(FOURIER_INPUT)), weight, **ctx.options)
        # Detached, or autograd would forbid changing this view in place.
        return mix_orientations(products, x.new_tensor(FOURIER_OUTPUT)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        if kernels := cpu_kernels_for([grad, x, weight]):
            of_x = kernels.pointwise([grad], weight, transposed=True)[0]
            grads, inputs = kernels.spectrum(grad, is_gradient=True), kernels.spectrum(x)
        else:
            into, grad = x.new_tensor(FOURIER_INPUT), mix_orientations(grad, x.new_tensor(FOURIER_OUTPUT).T)
            of_x = mix_orientations(F.conv_transpose2d(grad, weight, **ctx.options), into.T)
            grads, inputs = _by_product(grad), _by_product(mix_orientations(x, into))
        return of_x, (grads.mT @ inputs).view_as(weight), None


def dense_filter(weight: Tensor, rolls: Tensor) -> Tensor:
    """The ``(order * c_out, order * c_in, 1, 1)`` filter whose row of blocks ``i`` is rolled by ``i``."""
    order = weight.shape[2]
    if order == 1:
        return weight.unsqueeze(3)
    dense = torch.einsum("igh,och->iogc", rolls, weight)
    return dense.reshape(order * weight.shape[0], order * weight.shape[1], 1, 1)


def spatial_conv(x: Tensor, weight: Tensor, stride: int, centered: bool, groups: int = 1) -> Tensor:
    """Convolve with the padding that keeps the size, and about the centre if asked."""
    padding = [weight.shape[2] // 2] * 2
    if centered and stride > 1:
        weight, padding = centered_taps(weight, list(x.shape[2:]), stride, padding)
    return F.conv2d(
        x.contiguous(memory_format=torch.channels_last), weight, None, [stride, stride], padding, [1, 1], groups
    )


def pointwise_conv(x: Tensor, weight: Tensor, rolls: Tensor) -> Tensor:
    dilation = 1
    if not torch.jit.is_scripting():
        routes = routes_for(x)
        dilation = routes.dilation
        if takes_fourier_route(weight, routes) and not torch.jit.is_tracing():
            return _FourierConv.apply(x, fourier_filter(weight), dilation)
    return F.conv2d(x, dense_filter(weight, rolls), dilation=dilation)


def _two_steps(x: Tensor, weight: Tensor, rolls: Tensor, taps: Tensor, stride: int, centered: bool) -> Tensor:
    return spatial_conv(pointwise_conv(x, weight, rolls), taps, stride, centered, taps.shape[0])


def separable_conv(x: Tensor, weight: Tensor, rolls: Tensor, taps: Tensor, stride: int, centered: bool) -> Tensor:
    """A pointwise convolution by ``weight``, then a depthwise one by ``taps``."""
    if not torch.jit.is_scripting():
        if x.shape[1] <= routes_for(x).merge_up_to:
            return spatial_conv(x, dense_filter(weight, rolls) * taps, stride, centered)
        if stride > 1 and x.requires_grad:
            # The map between the steps is four times the output's size: rebuild it, don't keep it.
            return recomputed(_two_steps, x, weight, rolls, taps, stride, centered, random=False)
    return _two_steps(x, weight, rolls, taps, stride, centered)
