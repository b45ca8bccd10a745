"""Batch norm and SiLU, forward and backward.

Sums are split over a fixed number of parts and joined in order, so results repeat on any number of threads.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from r2mm.layers.kernels.cpu.activation import sigmoid
from r2mm.layers.kernels.cpu.openmp import barrier, dense, inline, kernel, matrix, part_of, real, share

PARTIAL_SUMS = 64
ROW = 256  # values that an inner loop needs to run at full speed

# A norm has many steps of one value for each field. Every thread repeats them, which is faster than a call to torch.
# Its kernels take the partial sums, the map, and then the weight, the bias and the statistics of the fields.


@inline
def _rows(job: Any, index: int) -> np.ndarray:
    """A map in rows as wide as the partial sums, which hold several pixels if those have few fields."""
    return matrix(job, index).reshape(-1, matrix(job, 0).shape[1])


@inline
def _fields(job: Any) -> int:
    return matrix(job, 2).shape[1]


@inline
def _terms(job: Any, mean: Any, inv_std: Any) -> Any:
    """The mean, scale and bias along a row."""
    weight, bias, terms = matrix(job, 2)[0], matrix(job, 3)[0], np.empty((3, matrix(job, 0).shape[1]), float32)
    for first in range(0, terms.shape[1], len(bias)):
        for j in range(len(bias)):
            terms[0, first + j], terms[1, first + j], terms[2, first + j] = mean[j], weight[j] * inv_std[j], bias[j]
    return terms[0], terms[1], terms[2]


@inline
def _origin(job: Any) -> np.ndarray:
    """Sums about a typical value don't cancel: the median of three pixels, at places that no image size lines up."""
    pixels, origin = matrix(job, 1).reshape(-1, _fields(job)), np.empty(matrix(job, 0).shape[1], float32)
    a, b, c = pixels[int(0.1459 * len(pixels))], pixels[int(0.4721 * len(pixels))], pixels[int(0.8541 * len(pixels))]
    for first in range(0, len(origin), len(a)):
        for j in range(len(a)):
            origin[first + j] = min(max(a[j], min(b[j], c[j])), max(b[j], c[j]))
    return origin


@inline
def _means(job: Any) -> Any:
    """Each field's two sums over the number of its values, and that number."""
    sums, fields = matrix(job, 0).reshape(PARTIAL_SUMS, -1), _fields(job)
    rows, means, count = np.zeros(sums.shape[1]), np.zeros((2, fields)), matrix(job, 1).size // fields
    for part in range(PARTIAL_SUMS):
        for j in range(len(rows)):
            rows[j] += sums[part, j]
    for first in range(0, len(rows), fields):
        for j in range(fields):
            means[2 * first // len(rows), j] += rows[first + j] / count
    return means[0], means[1], count


@inline
def _moments(job: Any) -> None:
    sums, x, origin = matrix(job, 0), _rows(job, 1), _origin(job)
    for part in share(PARTIAL_SUMS):
        first, second = sums[2 * part], sums[2 * part + 1]
        for i in part_of(len(x), part, PARTIAL_SUMS):
            for j in range(len(origin)):
                value = x[i, j] - origin[j]
                first[j] += value
                second[j] += value * value


@kernel
def _output(job: Any) -> None:
    _moments(job)
    barrier()
    x, kept, out = _rows(job, 1), matrix(job, 4), _rows(job, 5)
    running_mean, running_var, momentum, eps = matrix(job, 6)[0], matrix(job, 7)[0], real(job, 8), real(job, 9)
    (first, second, count), origin, own = _means(job), _origin(job), np.empty_like(kept)
    for j in range(len(first)):
        var = max(second[j] - first[j] * first[j], 0.0)
        own[0, j], own[1, j] = origin[j] + first[j], 1 / math.sqrt(var + eps)
        if len(share(1)):
            kept[0, j], kept[1, j] = own[0, j], own[1, j]
            if count > 1:
                running_mean[j] += momentum * (own[0, j] - running_mean[j])
                running_var[j] += momentum * (var * count / (count - 1) - running_var[j])
    mean, scale, bias = _terms(job, own[0], own[1])
    for i in share(len(x)):
        for j in range(len(mean)):
            y = (x[i, j] - mean[j]) * scale[j] + bias[j]
            out[i, j] = y * sigmoid(y)


@inline
def _through_silu(job: Any) -> None:
    sums, x, kept, out, grad = matrix(job, 0), _rows(job, 1), matrix(job, 4), _rows(job, 5), _rows(job, 8)
    mean, scale, bias = _terms(job, kept[0], kept[1])
    for part in share(PARTIAL_SUMS):
        of_bias, of_scale = sums[2 * part], sums[2 * part + 1]
        for i in part_of(len(x), part, PARTIAL_SUMS):
            for j in range(len(mean)):
                y = (x[i, j] - mean[j]) * scale[j] + bias[j]
                gate = sigmoid(y)
                out[i, j] = grad[i, j] * gate * (float32(1) + y * (float32(1) - gate))
            for j in range(len(mean)):  # apart, as LLVM vectorises no loop over so many arrays
                value, centered = out[i, j], x[i, j] - mean[j]
                of_bias[j] += value
                of_scale[j] += value * centered


@kernel
def _through_norm(job: Any) -> None:
    _through_silu(job)
    barrier()
    x, kept, grad, of_weight, of_bias = _rows(job, 1), matrix(job, 4), _rows(job, 5), matrix(job, 6), matrix(job, 7)
    (first, second, count), (mean, scale, _) = _means(job), _terms(job, kept[0], kept[1])
    offset, slope = np.empty_like(mean), np.empty_like(mean)
    for j in range(len(first)):
        for column in range(j, len(mean), len(first)):
            offset[column], slope[column] = first[j], second[j] * kept[1, j] * kept[1, j]
        if len(share(1)):
            of_weight[0, j], of_bias[0, j] = second[j] * count * kept[1, j], first[j] * count
    for i in share(len(x)):
        for j in range(len(mean)):
            grad[i, j] = (grad[i, j] - offset[j] - (x[i, j] - mean[j]) * slope[j]) * scale[j]


def _new_sums(x: Tensor, fields: int) -> Tensor:
    return x.new_zeros(2 * PARTIAL_SUMS, fields * math.gcd(x.numel() // fields, 1 << (ROW // fields).bit_length()))


def norm_silu(x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The output, and each field's mean and inverse deviation ``(2, fields)``. It updates those of ``norm``."""
    x, running, fields = dense(x), (norm.running_mean, norm.running_var), len(weight)
    if x.shape[1] % fields or any(one.shape != (fields,) for one in (bias, *running)):
        raise ValueError(f"a map of {x.shape[1]} channels does not fit this norm's parameters")
    sums, kept, out = _new_sums(x, fields), x.new_empty(2, fields), torch.empty_like(x)
    _output(sums, x, weight, bias, kept, out, *running, float(norm.momentum), float(norm.eps))
    return out, kept


def norm_silu_grads(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
    """Of ``x``, ``weight`` and ``bias``."""
    grads = torch.empty_like(x := dense(x)), torch.empty_like(weight), torch.empty_like(bias)
    _through_norm(_new_sums(x, len(weight)), x, weight, bias, kept, *grads, dense(grad))
    return grads
