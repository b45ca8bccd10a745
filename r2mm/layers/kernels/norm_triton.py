"""Training-mode batch norm and SiLU as Triton kernels over a ``(rows, fields)`` matrix.

Sums are split over a fixed number of programs and joined in order, with no atomics, so results repeat.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

TILE = 4096  # elements that a program holds at once
MAX_PARTIAL_SUMS = 1024


@triton.jit
def _tile(first_row, rows, C: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = first_row + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    return row.to(tl.int64) * C + column, row < rows


@triton.jit
def _per_field(pointer, COLS: tl.constexpr):
    return tl.load(pointer + tl.program_id(1) * COLS + tl.arange(0, COLS)).to(tl.float32)[None, :]


@triton.jit
def _store_sums(sums, first, second, C: tl.constexpr, COLS: tl.constexpr):
    where = sums + tl.program_id(0) * 2 * C + tl.program_id(1) * COLS + tl.arange(0, COLS)
    tl.store(where, tl.sum(first, 0))
    tl.store(where + C, tl.sum(second, 0))


@triton.jit
def _normalize(x, weight, bias, stats, offsets, inside, C: tl.constexpr, COLS: tl.constexpr):
    value = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    unit = (value - _per_field(stats, COLS)) * _per_field(stats + C, COLS)
    return unit, unit * _per_field(weight, COLS) + _per_field(bias, COLS)


@triton.jit
def _through_silu(grad, offsets, inside, y):
    gate = tl.sigmoid(y)
    return tl.load(grad + offsets, inside, other=0.0).to(tl.float32) * gate * (1 + y * (1 - gate))


@triton.jit(do_not_specialize=["rows"])
def _moments(x, sums, counts, rows, C: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Each program's mean, and its sum of squares about that mean, by Welford's updates: nothing cancels."""
    count = tl.zeros((ROWS, 1), tl.float32)
    mean, squares = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        offsets, inside = _tile(start, rows, C, ROWS, COLS)
        value = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
        step = tl.where(inside, value - mean, 0.0)
        count += inside.to(tl.float32)
        mean += step * (1 / tl.maximum(count, 1.0))
        squares += step * (value - mean)
    total = tl.sum(count)
    shares = mean * (count / total)
    gap = mean - tl.sum(shares, 0)[None, :]
    _store_sums(sums, shares, squares + count * gap * gap, C, COLS)
    tl.store(counts + tl.program_id(0), total)


@triton.jit(do_not_specialize=["rows", "parts"])
def _statistics(
    sums, counts, stats, running_mean, running_var, rows, parts, momentum, eps, C: tl.constexpr, PARTS: tl.constexpr
):
    field, part = tl.program_id(0), tl.arange(0, PARTS)
    count = tl.load(counts + part, part < parts, other=0.0)
    means = tl.load(sums + part * 2 * C + field, part < parts, other=0.0)
    squares = tl.load(sums + part * 2 * C + C + field, part < parts, other=0.0)
    mean = tl.sum(count * means) / rows
    var = tl.sum(squares + count * (means - mean) * (means - mean)) / rows
    tl.store(stats + field, mean)
    tl.store(stats + C + field, 1 / tl.sqrt(var + eps))
    unbiased = var * rows / tl.maximum(rows - 1, 1)
    tl.store(running_mean + field, tl.load(running_mean + field) * (1 - momentum) + mean * momentum)
    tl.store(running_var + field, tl.load(running_var + field) * (1 - momentum) + unbiased * momentum)


@triton.jit(do_not_specialize=["rows"])
def _output(x, weight, bias, stats, out, rows, C: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    offsets, inside = _tile(tl.program_id(0) * ROWS, rows, C, ROWS, COLS)
    _, y = _normalize(x, weight, bias, stats, offsets, inside, C, COLS)
    tl.store(out + offsets, y * tl.sigmoid(y), inside)


@triton.jit(do_not_specialize=["rows"])
def _parameter_grads(x, weight, bias, stats, grad, sums, rows, C: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    of_weight, of_bias = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        offsets, inside = _tile(start, rows, C, ROWS, COLS)
        unit, y = _normalize(x, weight, bias, stats, offsets, inside, C, COLS)
        grad_y = _through_silu(grad, offsets, inside, y)
        of_weight += grad_y * unit
        of_bias += grad_y
    _store_sums(sums, of_weight, of_bias, C, COLS)


@triton.jit(do_not_specialize=["rows"])
def _input_grad(
    x, weight, bias, stats, grad, totals, out, rows, C: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    offsets, inside = _tile(tl.program_id(0) * ROWS, rows, C, ROWS, COLS)
    unit, y = _normalize(x, weight, bias, stats, offsets, inside, C, COLS)
    through_statistics = (unit * _per_field(totals, COLS) + _per_field(totals + C, COLS)) / rows
    scale = _per_field(weight, COLS) * _per_field(stats + C, COLS)
    tl.store(out + offsets, (_through_silu(grad, offsets, inside, y) - through_statistics) * scale, inside)


def _tiling(x: Tensor) -> tuple[tuple[int, int, int, int], tuple[int, int], tuple[int, int]]:
    """The kernels' size arguments, the grid with a program per tile, and the grid for sums."""
    fields = x.shape[1]
    rows = x.numel() // fields
    columns = min(fields & -fields, 128)  # the largest power of two that divides it
    tiles, strips = -(-rows * columns // TILE), fields // columns
    parts = min(tiles, max(MAX_PARTIAL_SUMS // strips, 1))
    return (rows, fields, TILE // columns, columns), (tiles, strips), (parts, strips)


class TritonNormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        sizes, grid, sum_grid = _tiling(x)
        rows, fields, parts = sizes[0], sizes[1], sum_grid[0]
        sums = x.new_empty((parts, 2, fields), dtype=torch.float32)
        counts, stats, out = sums.new_empty(parts), sums.new_empty((2, fields)), torch.empty_like(x)
        running = (norm.running_mean, norm.running_var)
        with torch.cuda.device_of(x):
            _moments[sum_grid](x, sums, counts, *sizes)
            _statistics[(fields,)](
                sums, counts, stats, *running, rows, parts, norm.momentum, norm.eps, fields, MAX_PARTIAL_SUMS
            )
            _output[grid](x, weight, bias, stats, out, *sizes)
        ctx.save_for_backward(x, weight, bias, stats)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        x, grad = saved[0], grad.contiguous(memory_format=torch.channels_last)
        sizes, grid, sum_grid = _tiling(x)
        sums, out = x.new_empty((sum_grid[0], 2, x.shape[1]), dtype=torch.float32), torch.empty_like(x)
        _parameter_grads[sum_grid](*saved, grad, sums, *sizes, num_warps=8)
        totals = sums.sum(0)
        _input_grad[grid](*saved, grad, totals, out, *sizes, num_warps=8)
        return out, totals[0], totals[1], None
