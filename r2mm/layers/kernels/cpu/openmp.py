"""Run Numba kernels on torch's own OpenMP threads.

Numba's ``parallel=True`` would start a second pool, whose threads wait for cores that torch's still spin on.
"""

import ctypes
import struct
import zlib
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite.binding import add_symbol
from numba.extending import intrinsic
from torch import Tensor

# Fused multiply-adds, and no check for division by zero, which would stop a loop from being vectorised.
OPTIONS: dict[str, Any] = dict(fastmath={"contract"}, error_model="numpy")
inline = numba.njit(forceinline=True, **OPTIONS)
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # values in a register

_runtime = ctypes.CDLL(torch._C.__file__)  # its symbols include those of the libraries that it links
_runtime.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]


def _external(name: str) -> Any:
    add_symbol(f"r2mm_{name}", ctypes.cast(getattr(_runtime, name), ctypes.c_void_p).value)
    return numba.types.ExternalFunction(f"r2mm_{name}", numba.int32())


_thread, _threads = _external("omp_get_thread_num"), _external("omp_get_num_threads")
barrier = _external("GOMP_barrier")  # inside a kernel: wait for the other threads


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    result = numba.types.CPointer(numba.float32)
    return result(address), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(result))


@inline
def matrix(job: Any, index: int) -> np.ndarray:
    """Inside a kernel: a matrix, a vector as one row, or a channels-last map as ``(pixels, channels)``."""
    return numba.carray(_pointer(job[3 * index]), (job[3 * index + 1], job[3 * index + 2]))  # type: ignore[call-arg]


@inline
def number(job: Any, index: int) -> int:
    """Inside a kernel: an argument that is an integer, or a tensor's address."""
    return job[3 * index]


@inline
def real(job: Any, index: int) -> Any:
    """Inside a kernel: an argument that is a float."""
    return np.int64(job[3 * index]).view(np.float64)


@inline
def part_of(count: int, index: int, parts: int) -> range:
    """One of ``parts`` nearly equal pieces of ``range(count)``."""
    return range(count * index // parts, count * (index + 1) // parts)


@inline
def share(count: int) -> range:
    """Inside a kernel: this thread's part of ``range(count)``."""
    return part_of(count, _thread(), _threads())


def dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _entry(x: Tensor | float) -> tuple[int, int, int]:
    if not isinstance(x, Tensor):
        return x if isinstance(x, int) else struct.unpack("q", struct.pack("d", x))[0], 0, 0
    is_dense = x.is_contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)
    if not (is_dense and x.is_cpu and x.dtype == torch.float32):
        raise TypeError(f"a CPU kernel takes dense float32 tensors, not {x.dtype} on {x.device}")
    columns = x.size(min(x.ndim - 1, 1))
    return x.data_ptr(), x.numel() // columns, columns


def kernel(body: Callable[[Any], None]) -> Callable[..., None]:
    """Make a function of tensors and numbers, whose ``body`` every thread runs. It compiles at first use."""
    # Numba's cache watches only the file of ``body``, and goes by its name.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    body.__qualname__ += f"_{zlib.crc32(sources):x}_{LANES}"

    @cache
    def compiled() -> Any:
        signature = numba.void(numba.types.CPointer(numba.int64))
        try:
            return numba.cfunc(signature, cache=True, **OPTIONS)(body)
        except Exception:  # its cache is damaged, or there is nowhere to keep one
            return numba.cfunc(signature, **OPTIONS)(body)

    def launch(*arguments: Tensor | float) -> None:
        job = array("q", [value for argument in arguments for value in _entry(argument)])
        _runtime.GOMP_parallel(compiled().address, job.buffer_info()[0], torch.get_num_threads(), 0)

    return launch
