"""Activation checkpointing under which a norm counts each batch once, not twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_inside = ContextVar("inside", default=False)


@contextmanager
def _region(kept: list[Tensor]) -> Iterator[None]:
    token, before = _inside.set(True), [buffer.clone() for buffer in kept]
    try:
        yield
    finally:
        _inside.reset(token)
        for buffer, value in zip(kept, before, strict=True):
            buffer.data.copy_(value)


def recomputed(part: Callable[..., Tensor], *inputs: Any, random: bool = True) -> Tensor:
    """Call ``part``, keeping only its inputs for the backward pass. ``random`` says that it may draw numbers."""
    # A compiler decides for itself what to keep, and a region inside another would run three times.
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing() or _inside.get():
        return part(*inputs)
    buffers = part.named_buffers() if isinstance(part, nn.Module) else ()
    statistics = [buffer for name, buffer in buffers if "running" in name or "tracked" in name]
    return checkpoint(
        part,
        *inputs,
        use_reentrant=False,
        preserve_rng_state=random,
        context_fn=lambda: (_region([]), _region(statistics)),
    )
