"""The passes over memory between a CPU's convolutions, fused and compiled by Numba, in float32.

Sums are split over a fixed number of parts and joined in order, so results repeat on any number of threads.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from torch import Tensor

from r2mm.layers.kernels.openmp import inline, kernel, matrix, number, part_of, real, share

PARTIAL_SUMS = 64
ROW = 256  # values that an inner loop needs to run at full speed
_LN_2, _LOG2_E = float32(math.log(2)), float32(1 / math.log(2))
_ROUNDER = float32(1.5 * 2**23 + 127)  # adding it leaves the nearest integer, as an exponent, in the low bits


@numba.njit(forceinline=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy")
def _sigmoid(y: Any) -> Any:
    """As precise as torch's. ``exp`` would be a call for each value, so it is 2ⁿ times a Padé fraction."""
    y = min(max(y, float32(-40)), float32(40))
    rounded = y * _LOG2_E + _ROUNDER
    rest = y - (rounded - _ROUNDER) * _LN_2
    even, odd = float32(12) * (rest * rest) + float32(120), rest * (rest * rest + float32(60))
    above = (even + odd) * np.int32(float32(rounded).view(np.int32) << 23).view(float32)
    return above / (above + (even - odd))


@inline
def _silu_row(row: Any) -> None:
    for j in range(len(row)):
        row[j] *= _sigmoid(row[j])


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@kernel
def _silu(job: Any) -> None:
    x = matrix(job, 0)
    pixels = share(len(x))
    _silu_row(x[pixels.start : pixels.stop].reshape(-1))


def silu_(x: Tensor) -> Tensor:
    """SiLU, in place if the map is channels-last."""
    _silu(x := _dense(x))
    return x


@inline
def _first_four(weights: Any, x: Any, pixel: int, field: int) -> Any:
    a, b, c, d = weights
    return a * x[pixel, 0, field] + b * x[pixel, 1, field] + c * x[pixel, 2, field] + d * x[pixel, 3, field]


@kernel
def _mix(job: Any) -> None:
    x, weights, out = matrix(job, 0), matrix(job, 2), matrix(job, 3)
    # Unsigned, so that no index is checked for counting from the end.
    first_in, first_out, fields = np.uint64(number(job, 1)), np.uint64(number(job, 4)), np.uint64(number(job, 5))
    source, target = x.reshape(len(x), weights.shape[1], -1), out.reshape(len(out), len(weights), -1)
    for i in share(len(x)):
        for k in range(len(weights)):
            four, fifth = (weights[k, 0], weights[k, 1], weights[k, 2], weights[k, 3]), weights[k, -1]
            if source.shape[1] == 4:
                for j in range(fields):
                    target[i, k, first_out + j] = _first_four(four, source, i, first_in + j)
            else:
                for j in range(fields):
                    last = fifth * source[i, 4, first_in + j]
                    target[i, k, first_out + j] = _first_four(four, source, i, first_in + j) + last
        if number(job, 6):
            _silu_row(out[i])


def mix(maps: list[Tensor], weights: Tensor, chunks: int = 1, then_silu: bool = False) -> list[Tensor]:
    """Multiply orientations by 4×5 or 5×4 ``weights``: of several maps into one, or of one map into ``chunks``."""
    (batch, _, height, width), (after, before) = maps[0].shape, weights.shape
    if any(x.shape != (batch, x.shape[1], height, width) or x.shape[1] % (before * chunks) for x in maps):
        raise ValueError(f"maps of shapes {[tuple(x.shape) for x in maps]} do not fit this layer")
    maps, fields = [_dense(x) for x in maps], [x.shape[1] // before // chunks for x in maps]
    shape, outputs = (batch, after * sum(fields), height, width), []
    for chunk in range(chunks):
        outputs.append(torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last))
        for i, x in enumerate(maps):
            _mix(x, chunk * fields[i], weights, outputs[-1], sum(fields[:i]), fields[i], then_silu)
    return outputs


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


@kernel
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
            out[i, j] = y * _sigmoid(y)


@kernel
def _through_silu(job: Any) -> None:
    sums, x, kept, out, grad = matrix(job, 0), _rows(job, 1), matrix(job, 4), _rows(job, 5), _rows(job, 6)
    mean, scale, bias = _terms(job, kept[0], kept[1])
    for part in share(PARTIAL_SUMS):
        of_bias, of_scale = sums[2 * part], sums[2 * part + 1]
        for i in part_of(len(x), part, PARTIAL_SUMS):
            for j in range(len(mean)):
                y = (x[i, j] - mean[j]) * scale[j] + bias[j]
                gate = _sigmoid(y)
                out[i, j] = grad[i, j] * gate * (float32(1) + y * (float32(1) - gate))
            for j in range(len(mean)):  # apart, as LLVM vectorises no loop over so many arrays
                value, centered = out[i, j], x[i, j] - mean[j]
                of_bias[j] += value
                of_scale[j] += value * centered


@kernel
def _through_norm(job: Any) -> None:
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
    x, running, fields = _dense(x), (norm.running_mean, norm.running_var), len(weight)
    if x.shape[1] % fields or any(one.shape != (fields,) for one in (bias, *running)):
        raise ValueError(f"a map of {x.shape[1]} channels does not fit this norm's parameters")
    sums, kept, out = _new_sums(x, fields), x.new_empty(2, fields), torch.empty_like(x)
    _moments(sums, x, weight)
    _output(sums, x, weight, bias, kept, out, *running, float(norm.momentum), float(norm.eps))
    return out, kept


def norm_silu_grads(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
    """Of ``x``, ``weight`` and ``bias``."""
    shared = _new_sums(x := _dense(x), len(weight)), x, weight, bias, kept
    grads = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
    _through_silu(*shared, grads[0], _dense(grad))
    _through_norm(*shared, *grads)
    return grads
