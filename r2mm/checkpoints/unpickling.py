"""Open mmengine's and timm's checkpoints without running anything that they hold."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from r2mm.patching import environment


class _Discarded:
    """Takes the place of mmengine's log history, which we never read."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _no_attribute(*_: Any) -> None:
    return None


def _harmless_globals() -> list[Any]:
    numbers = (np.dtype(code) for code in "?bBhHiIlLqQefd")
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *map(type, numbers),
        *((f, f"numpy.{core}.multiarray.{name}") for name, f in builders.items() for core in ("core", "_core")),
        (_Discarded, "mmengine.logging.history_buffer.HistoryBuffer"),
        (_no_attribute, "builtins.getattr"),
    ]


@contextmanager
def data_only_loading() -> Iterator[None]:
    """Inside, every ``torch.load`` refuses code, even one that asks for ``weights_only=False``."""
    allowed = torch.serialization.get_safe_globals()  # leaving the context would take these away
    ours = [entry for entry in _harmless_globals() if entry not in allowed]
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with environment(**forced), torch.serialization.safe_globals(ours):
        yield
