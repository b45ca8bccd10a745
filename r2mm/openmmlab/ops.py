"""Stands in for `mmcv._ext`, the compiled ops that mmcv-lite lacks, on torchvision's kernels.

mmcv's autograd functions fix the signatures: they allocate each result and pass it in to be filled.
Arguments with a leading underscore are the compiled ops' scratch space.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from r2mm.errors import UserError

_kernels = torch.ops.torchvision
_AVERAGE_POOLING = 1


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """Every other op exists, since mmcv checks for all of them on import, and fails when called."""
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)


def _refuse(op: str) -> NoReturn:
    raise UserError(f"mmcv's op {op} has no stand-in in r2mm: install an mmcv with compiled ops to use it")


def _widen(*tensors: Tensor) -> list[Tensor]:
    """One dtype of at least float32: the kernels take no mixture, and not every half type."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return [tensor.to(dtype).contiguous() for tensor in tensors]


def get_compiler_version() -> str:
    return f"n/a (ops from torchvision {torchvision.__version__})"


def get_compiling_cuda_version() -> str:
    return torch.version.cuda or "not available"


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes, scores = _widen(boxes, scores)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, pool_mode: int, **options: Any
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        _refuse("roi_align with pool_mode='max'")
    output.copy_(_kernels.roi_align(*_widen(input, rois), *_roi_arguments(options)))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    _argmax_y: Tensor,
    _argmax_x: Tensor,
    grad_input: Tensor,
    **options: Any,
) -> None:
    arguments = _roi_arguments(options, *grad_input.shape)
    grad_input.copy_(_kernels._roi_align_backward(*_widen(grad_output, rois), *arguments))


def _roi_arguments(options: dict[str, Any], *input_shape: int) -> list[Any]:
    grid = [options[name] for name in ("spatial_scale", "aligned_height", "aligned_width")]
    return [*grid, *input_shape, options["sampling_ratio"], options["aligned"]]


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_buffers: Tensor, **options: int
) -> None:
    output.copy_(_kernels.deform_conv2d(*_deform_arguments(options, input, weight, offset)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    _columns: Tensor,
    **options: int,
) -> None:
    gradients = _deform_gradients(grad_output, options, input, weight, offset)
    grad_input.copy_(gradients[0])
    grad_offset.copy_(gradients[2])


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, *_buffers: Tensor, **options: int
) -> None:
    # mmcv does not pass the weight, on which its own gradient does not depend.
    gradients = _deform_gradients(grad_output, options, input, torch.zeros_like(grad_weight), offset)
    grad_weight.add_(gradients[1], alpha=options["scale"])


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    _columns: Tensor,
    **options: int,
) -> None:
    output.copy_(_kernels.deform_conv2d(*_deform_arguments(options, input, weight, offset, mask, bias)))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    _columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **options: int,
) -> None:
    gradients = _deform_gradients(grad_output, options, input, weight, offset, mask, bias)
    results = (grad_input, grad_weight, grad_offset, grad_mask, grad_bias)
    for result, gradient in zip(results, gradients, strict=True):
        if result.numel():
            result.copy_(gradient)


def _deform_arguments(
    options: dict[str, int],
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Any]:
    modulated = mask is not None
    if modulated:
        names = ["stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w"]
    else:
        names = ["dH", "dW", "padH", "padW", "dilationH", "dilationW"]
    if mask is None:
        mask = input.new_zeros(len(input), 1)
    if bias is None or not bias.numel():
        bias = input.new_zeros(len(weight))
    geometry = [options[name] for name in (*names, "group", "deformable_group")]
    return [*_widen(input, weight, offset, mask, bias), *geometry, modulated]


def _deform_gradients(grad_output: Tensor, options: dict[str, int], *operands: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the input, weight, offset, mask and bias."""
    with torch.autocast(grad_output.device.type, enabled=False):  # it would reach the kernel's own products
        return _kernels._deform_conv2d_backward(*_widen(grad_output), *_deform_arguments(options, *operands))


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(_widen(input)[0], target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = _widen(input)[0].detach().requires_grad_()
        total = _focal_loss(logits, target, weight, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(total, logits)[0])


def _focal_loss(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """The loss of each logit. A target equal to the number of classes is background."""
    positive = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margin = torch.where(positive, logits, -logits)
    # In logarithms, as torchvision's (1 - p) ** gamma has a NaN gradient at saturated logits for gamma < 1.
    loss = -torch.exp(gamma * F.logsigmoid(-margin)) * F.logsigmoid(margin)
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    return loss * F.pad(weight, [0, 1], value=1)[target, None] if weight.numel() else loss
