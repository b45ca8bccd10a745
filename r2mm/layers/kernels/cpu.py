"""The passes over memory between a CPU's convolutions, fused and compiled by Numba, in float32.

Sums are split over a fixed number of parts and joined in order, so results repeat on any number of threads.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from torch import Tensor

from r2mm.layers.kernels.openmp import inline, kernel, matrix, number, part_of, share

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


@inline
def _rows(job: Any, index: int) -> np.ndarray:
    """A map in rows as wide as the per-field terms, which are argument 0."""
    return matrix(job, index).reshape(-1, matrix(job, 0).shape[1])


@kernel
def _moments(job: Any) -> None:
    origin, x, sums = matrix(job, 0)[0], _rows(job, 1), matrix(job, 2)
    for part in share(PARTIAL_SUMS):
        first, second = sums[2 * part], sums[2 * part + 1]
        for i in part_of(len(x), part, PARTIAL_SUMS):
            for j in range(len(origin)):
                value = x[i, j] - origin[j]
                first[j] += value
                second[j] += value * value


@kernel
def _output(job: Any) -> None:
    terms, x, out = matrix(job, 0), _rows(job, 1), _rows(job, 2)
    mean, scale, bias = terms[0], terms[1], terms[2]
    for i in share(len(x)):
        for j in range(len(mean)):
            y = (x[i, j] - mean[j]) * scale[j] + bias[j]
            out[i, j] = y * _sigmoid(y)


@kernel
def _through_silu(job: Any) -> None:
    terms, x, grad, out, sums = matrix(job, 0), _rows(job, 1), _rows(job, 2), _rows(job, 3), matrix(job, 4)
    mean, scale, bias = terms[0], terms[1], terms[2]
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
    terms, x, grad = matrix(job, 0), _rows(job, 1), _rows(job, 2)
    mean, scale, offset, slope = terms[0], terms[1], terms[2], terms[3]
    for i in share(len(x)):
        for j in range(len(mean)):
            grad[i, j] = (grad[i, j] - offset[j] - (x[i, j] - mean[j]) * slope[j]) * scale[j]


def _terms(x: Tensor, *per_field: Tensor) -> Tensor:
    """Repeat each along a row, which holds several pixels of ``x`` if they have few fields."""
    fields = x.shape[1]
    pixels = math.gcd(x.numel() // fields, 1 << (ROW // fields).bit_length())
    return torch.stack(per_field)[:, None].expand(-1, pixels, -1).contiguous().flatten(1)  # `repeat` is slower


def _sum_with(summing: Callable[..., None], terms: Tensor, x: Tensor, *maps: Tensor) -> Tensor:
    """Run a kernel that gives two sums for each field."""
    sums = terms.new_zeros(2 * PARTIAL_SUMS, terms.shape[1])
    summing(terms, x, *maps, sums)
    return sums.view(PARTIAL_SUMS, 2, -1, x.shape[1]).sum(0).sum(1)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each field's mean and biased variance."""
    x, count = _dense(x), x.numel() // x.shape[1]
    # Sums about a typical value don't cancel: the median of three pixels, at places that no image size lines up.
    pixels = x.permute(0, 2, 3, 1).view(count, -1)
    a, b, c = (pixels[int(place * count)] for place in (0.1459, 0.4721, 0.8541))
    origin = a.clamp(b.minimum(c), b.maximum(c))
    first, second = _sum_with(_moments, _terms(x, origin), x) / count
    return origin + first, (second - first**2).clamp_(min=0)


def norm_silu(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inv_std: Tensor) -> Tensor:
    out = torch.empty_like(x := _dense(x))
    _output(_terms(x, mean, weight * inv_std, bias), x, out)
    return out


def norm_silu_grads(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inv_std: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of ``x``, ``weight`` and ``bias``, where the statistics are those of ``x``."""
    x, scale, count = _dense(x), weight * inv_std, x.numel() // x.shape[1]
    out = torch.empty_like(x)
    of_bias, of_scale = _sum_with(_through_silu, _terms(x, mean, scale, bias), x, _dense(grad), out)
    of_weight = of_scale * inv_std
    _through_norm(_terms(x, mean, scale, of_bias / count, of_weight * inv_std / count), x, out)
    return out, of_weight, of_bias
