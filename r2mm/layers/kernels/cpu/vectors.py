"""Two inner loops in LLVM's vectors, as its own loops are slow on rows of so few values. They take addresses."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import intrinsic

from r2mm.layers.kernels.cpu.openmp import LANES, inline

ROWS = 8  # sums that `multiply` keeps in registers
BYTES = 4


def _at(builder: Any, address: Any, steps: Any, step: Any, lanes: int = 1) -> Any:
    """A pointer to ``lanes`` values, ``steps × step`` values after an address."""
    steps, step = (address.type(one) if isinstance(one, int) else one for one in (steps, step))
    start = builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [builder.mul(steps, step)])
    return builder.bitcast(start, ir.VectorType(ir.FloatType(), lanes).as_pointer())


def _combination(signs: Sequence[Sequence[int]], lanes: int) -> Any:
    def build(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        source, source_step, target, target_step = arguments
        rows = [builder.load(_at(builder, source, i, source_step, lanes), align=BYTES) for i in range(len(signs[0]))]
        for i, own in enumerate(signs):
            total = rows[0].type(-0.0)
            for sign, row in zip(own, rows, strict=True):
                total = total if not sign else builder.fadd(total, row) if sign > 0 else builder.fsub(total, row)
            builder.store(total, _at(builder, target, i, target_step, lanes), BYTES)

    return intrinsic(lambda _, source, source_step, target, target_step: (numba.void(*[numba.int64] * 4), build))


def combining(signs: Sequence[Sequence[int]]) -> Callable[[int, int, int, int, int], None]:
    """A function that multiplies rows of ``count`` values, which lie a step apart, by this matrix of 1, 0 and -1."""
    eight, one = _combination(signs, 8), _combination(signs, 1)

    @inline
    def combine(source: int, source_step: int, target: int, target_step: int, count: int) -> None:
        if count < 8:
            for j in range(count):
                one(source + BYTES * j, source_step, target + BYTES * j, target_step)
        else:
            for first in range(0, count, 8):
                j = min(first, count - 8)
                eight(source + BYTES * j, source_step, target + BYTES * j, target_step)

    return combine


@intrinsic
def multiply(_: Any, x: Any, columns: Any, panel: Any, out: Any, out_step: Any) -> Any:
    """``ROWS`` rows of ``x`` times a ``(columns + 1, LANES)`` panel, whose last row is a bias."""

    def build(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        x, columns, panel, out, out_step = arguments
        bias = builder.load(_at(builder, panel, columns, LANES, LANES), align=BYTES)
        sums, first_lane = [alloca_once_value(builder, bias) for _ in range(ROWS)], ir.VectorType(ir.IntType(32), LANES)
        with for_range(builder, columns) as loop:
            weights = builder.load(_at(builder, panel, loop.index, LANES, LANES), align=BYTES)
            for row, total in enumerate(sums):
                place = builder.add(builder.mul(columns, columns.type(row)), loop.index)
                value = builder.load(_at(builder, x, place, 1), align=BYTES)
                in_every_lane = builder.shuffle_vector(value, value, first_lane(None))
                product = builder.fmul(in_every_lane, weights, "", ["contract"])
                builder.store(builder.fadd(builder.load(total), product, "", ["contract"]), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), _at(builder, out, row, out_step, LANES), BYTES)

    return numba.void(*[numba.int64] * 5), build
