"""Keep mmengine's registries from importing what a string names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.registry import Registry

from r2mm.errors import UserError

# These parts of mmdet open further files or evaluate strings as they are built.
_UNSAFE_MODULES = ("language_models", "track", ".mot.", ".vis.", ".lad", "kd_one_stage", "vlfusion")


def refusal(source: object, name: object) -> UserError:
    return UserError(f"{source} asks for {name!r}, which is not a registered part that is safe to build")


@contextmanager
def registered_parts_only(source: object) -> Iterator[None]:
    """Inside, a look-up finds a safe, registered class or nothing. Any config value can become a look-up."""
    look_up = Registry.get

    def guarded(registry: Registry, key: str) -> Any:
        if not str(key).removeprefix("mmdet.").isidentifier():
            raise refusal(source, key)
        found = look_up(registry, key)
        if found and any(part in found.__module__ for part in _UNSAFE_MODULES):
            raise refusal(source, key)
        return found

    with patch.object(Registry, "get", guarded), patch("mmengine.registry.registry.get_object_from_string", {}.get):
        yield
