"""Whether our compiled kernels can run. Where they cannot, torch's own operators give the same result."""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Loading Numba takes half a second, which is about what the kernels save on this many values.
BREAK_EVEN = 500_000_000
_values_to_wait = ContextVar("values_to_wait", default=0)
SUITS_CPU_KERNELS = sys.platform == "linux" and hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel")


@cache
def has_triton() -> bool:
    compiler = os.environ.get("CC") or which("gcc") or which("clang")  # Triton builds its launchers with one
    return bool(find_spec("triton") and compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()


@cache
def _load_cpu_kernels() -> Any:
    if not SUITS_CPU_KERNELS:
        return None
    try:
        import numba
    except ImportError:  # also what it raises beside a NumPy that is newer than it knows
        return None
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return None
    from r2mm.layers.kernels import cpu as cpu_kernels

    return cpu_kernels


def _is_recording() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _is_plain_memory(x: Tensor) -> bool:
    if type(x) is not Tensor or not (x.is_cpu and x.dtype == torch.float32 and x.ndim == 4):
        return False
    return torch._C._has_storage(x) and not x._is_zerotensor() and x.numel() > 0


@contextmanager
def cpu_kernels_deferred() -> Iterator[None]:
    """For a job that may be short: inside, torch's operators run until loading the kernels would have paid."""
    token = _values_to_wait.set(0 if "numba" in sys.modules else BREAK_EVEN)
    try:
        yield
    finally:
        _values_to_wait.reset(token)


def is_plain_run(maps: list[Tensor]) -> bool:
    """Whether these are float32 maps on the CPU, and neither autograd nor anything else records the operators."""
    try:
        if _is_recording() or not all(map(_is_plain_memory, maps)):
            return False
    except AttributeError:  # this torch has dropped one of the private names that tell
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in maps))


def cpu_kernels_for(maps: list[Tensor]) -> Any:
    """The ``cpu`` module, or None. They write to memory unseen, so the run must be plain."""
    if not is_plain_run(maps):
        return None
    if (left := _values_to_wait.get()) > 0:
        _values_to_wait.set(left - sum(x.numel() for x in maps))
        return None
    return _load_cpu_kernels()
