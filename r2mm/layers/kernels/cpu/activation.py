"""SiLU, in loops that LLVM can vectorise."""

import math
from typing import Any

import numba
import numpy as np
from numpy import float32
from torch import Tensor

from r2mm.layers.kernels.cpu.openmp import dense, inline, kernel, matrix, share

_LN_2, _LOG2_E = float32(math.log(2)), float32(1 / math.log(2))
_ROUNDER = float32(1.5 * 2**23 + 127)  # adding it leaves the nearest integer, as an exponent, in the low bits


@numba.njit(forceinline=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy")
def sigmoid(y: Any) -> Any:
    """As precise as torch's. ``exp`` would be a call for each value, so it is 2ⁿ times a Padé fraction."""
    y = min(max(y, float32(-40)), float32(40))
    rounded = y * _LOG2_E + _ROUNDER
    rest = y - (rounded - _ROUNDER) * _LN_2
    even, odd = float32(12) * (rest * rest) + float32(120), rest * (rest * rest + float32(60))
    above = (even + odd) * np.int32(float32(rounded).view(np.int32) << 23).view(float32)
    return above / (above + (even - odd))


@inline
def silu_row(row: Any) -> None:
    for j in range(len(row)):
        row[j] *= sigmoid(row[j])


@kernel
def _silu(job: Any) -> None:
    x = matrix(job, 0)
    pixels = share(len(x))
    silu_row(x[pixels.start : pixels.stop].reshape(-1))


def silu_(x: Tensor) -> Tensor:
    """SiLU, in place if the map is channels-last."""
    _silu(x := dense(x))
    return x
