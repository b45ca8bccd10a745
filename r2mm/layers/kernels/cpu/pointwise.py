"""A pointwise group convolution in the Fourier basis, a few pixels at a time, so that its steps stay in the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from r2mm.layers.kernels.cpu.activation import silu_row
from r2mm.layers.kernels.cpu.openmp import LANES, barrier, dense, inline, kernel, matrix, number, share
from r2mm.layers.kernels.cpu.vectors import BYTES, ROWS, combining, multiply
from r2mm.layers.kernels.fourier import FOURIER_INPUT, FOURIER_OUTPUT

TILE = 2 * ROWS  # pixels
FILTER, BIAS, PANELS, TRANSPOSED, THEN_SILU, INPUTS, OUTPUTS, MAPS = range(8)  # the kernel's arguments

_into_basis, _out_of_basis = combining(FOURIER_INPUT), combining(FOURIER_OUTPUT)
_gradient_into_basis = combining(list(zip(*FOURIER_OUTPUT, strict=True)))


@inline
def _pack(job: Any, panels: np.ndarray) -> None:
    """For each product and each ``LANES`` outputs, their weights by input and then their bias."""
    weights, bias, count = matrix(job, FILTER), matrix(job, BIAS), len(panels) // 5
    rows, columns = len(weights) // 5, weights.shape[1]
    for index in share(len(panels)):
        panel, product, first = panels[index], index // count, index % count * LANES
        panel[:] = 0
        if number(job, TRANSPOSED):  # the transposed circulant has the last two products swapped and negated
            sign, start = (float32(1), product * rows) if product < 3 else (float32(-1), (7 - product) * rows)
            for i in range(rows):
                for lane in range(min(LANES, columns - first)):
                    panel[i, lane] = sign * weights[start + i, first + lane]
        else:
            for lane in range(min(LANES, rows - first)):
                for i in range(columns):
                    panel[i, lane] = weights[product * rows + first + lane, i]
                if bias.size == len(weights):
                    panel[columns, lane] = bias[0, product * rows + first + lane]


@kernel
def _pointwise(job: Any) -> None:
    panels, inputs, pixels = matrix(job, PANELS), number(job, INPUTS), len(matrix(job, MAPS))
    columns, padded = panels.shape[1] // LANES - 1, len(panels) // 5 * LANES
    _pack(job, panels.reshape(len(panels), -1, LANES))
    barrier()
    spectra, products = np.zeros((5, TILE, columns), float32), np.empty((5, TILE, padded), float32)
    spectra_at, products_at = np.int64(spectra.ctypes.data), np.int64(products.ctypes.data)
    for tile in share(-(-pixels // TILE)):
        first, count, target = tile * TILE, min(TILE, pixels - tile * TILE), spectra_at
        for index in range(MAPS, MAPS + inputs):
            fields = matrix(job, index).shape[1] // 4
            for i in range(count):
                pixel = number(job, index) + BYTES * 4 * fields * (first + i)
                _into_basis(pixel, fields, target + BYTES * columns * i, TILE * columns, fields)
            target += BYTES * fields
        for product in range(5):
            for output in range(0, padded, LANES):
                panel = number(job, PANELS) + BYTES * (columns + 1) * (product * padded + output)
                for row in range(product * TILE, product * TILE + count, ROWS):
                    sums = products_at + BYTES * (padded * row + output)
                    multiply(spectra_at + BYTES * columns * row, columns, panel, sums, padded)  # type: ignore[call-arg]
        source: Any = products_at
        for index in range(MAPS + inputs, MAPS + inputs + number(job, OUTPUTS)):
            fields = matrix(job, index).shape[1] // 4
            for i in range(count):
                pixel = number(job, index) + BYTES * 4 * fields * (first + i)
                _out_of_basis(source + BYTES * padded * i, TILE * padded, pixel, fields, fields)
            source += BYTES * fields
            if number(job, THEN_SILU):
                silu_row(matrix(job, index)[first : first + count].reshape(-1))


def pointwise(
    maps: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None = None,
    chunks: int = 1,
    then_silu: bool = False,
    transposed: bool = False,
) -> list[Tensor]:
    """Join the maps' fields, convolve them by a ``fourier_filter``, and split the result into ``chunks``."""
    (batch, _, height, width), sizes = maps[0].shape, (len(weight) // 5, weight.shape[1])
    outputs, inputs = sizes[::-1] if transposed else sizes
    alike = all(x.shape == (batch, x.shape[1] // 4 * 4, height, width) for x in maps)
    if not alike or sum(x.shape[1] for x in maps) != 4 * inputs or outputs % chunks:
        raise ValueError(f"maps of shapes {[tuple(x.shape) for x in maps]} do not fit this layer")
    shape, panels = (batch, 4 * outputs // chunks, height, width), (5 * -(-outputs // LANES), (inputs + 1) * LANES)
    options: dict[str, Any] = dict(dtype=torch.float32, device="cpu")
    results = [torch.empty(shape, **options, memory_format=torch.channels_last) for _ in range(chunks)]
    settings = torch.empty(panels, **options), transposed, then_silu, len(maps), chunks
    _pointwise(dense(weight), 0 if bias is None else bias, *settings, *map(dense, maps), *results)
    return results


@kernel
def _spectrum(job: Any) -> None:
    pixels, fields = len(matrix(job, 0)), matrix(job, 1).shape[1]
    for i in share(pixels):
        source, target = number(job, 0) + BYTES * 4 * fields * i, number(job, 1) + BYTES * fields * i
        if number(job, 2):
            _gradient_into_basis(source, fields, target, pixels * fields, fields)
        else:
            _into_basis(source, fields, target, pixels * fields, fields)


def spectrum(x: Tensor, is_gradient: bool = False) -> Tensor:
    """What the five products take, or the gradient of what they give, as ``(5, pixels, fields)``."""
    out = x.new_empty(5 * x.numel() // x.shape[1], x.shape[1] // 4)
    _spectrum(dense(x), out, is_gradient)
    return out.view(5, -1, out.shape[1])
