"""Resolves `mmcv._ext` to r2mm's stand-in where mmcv has no compiled ops. Imports neither torch nor mmcv."""

import multiprocessing
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path


class _StandInFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "mmcv._ext":
            return None
        return spec_from_file_location(name, Path(__file__).with_name("ops.py"))

    def __reduce__(self) -> tuple[object, ...]:
        return _installed_finder, ()


_FINDER = _StandInFinder()


def install() -> None:
    """Supply the stand-in to this process and to those that it starts through multiprocessing."""
    # Last in line, so that compiled ops win.
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    # A spawned worker may hold only mmdet's objects and never import r2mm. It inherits this dictionary and
    # unpickles it before its target and arguments, and unpickling the finder installs it.
    multiprocessing.current_process()._config["r2mm_ops_finder"] = _FINDER  # type: ignore[attr-defined]


def _installed_finder() -> _StandInFinder:
    install()
    return _FINDER
