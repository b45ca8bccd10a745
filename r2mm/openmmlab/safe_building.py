"""Build what a file describes from allowed parts alone, so that no string in it is imported, opened or evaluated."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mmengine.registry.registry
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope, Registry
from mmengine.model import revert_sync_batchnorm
from torch import nn

from r2mm.errors import UserError
from r2mm.patching import replaced

# OpenMMLab's parts that open no file and evaluate no string when they are built or run. A test checks that.
ALLOWED = frozenset(Path(__file__).with_name("allowed_parts.txt").read_text(encoding="utf-8").split())


def _is_allowed(name: str, found: Any) -> bool:
    """Outside OpenMMLab and torch, a class is registered only because the user chose to import it."""
    return name in ALLOWED or not found.__module__.startswith(("mmdet.", "mmcv.", "mmengine.", "torch."))


def _refusal(source: object, name: object) -> UserError:
    return UserError(
        f"{source} asks for {name!r}, which is not a part that is known to be safe to build; "
        "if it is your own, name its module with --import"
    )


def _check_names(config: Any, source: object) -> None:
    """mmcv evaluates the ``type`` of an NMS, and mmengine imports a ``_scope_``."""
    if isinstance(config, Mapping):
        if config.get("_scope_", "mmdet") != "mmdet":
            raise _refusal(source, config["_scope_"])
        for nms in (config.get("nms"), config.get("nms_cfg")):
            if isinstance(nms, Mapping) and nms.get("type", "nms") not in ("nms", "soft_nms"):
                raise _refusal(source, nms["type"])
        if not str(config.get("type", "none")).removeprefix("mmdet.").isidentifier():
            raise _refusal(source, config["type"])
        config = list(config.values())
    for item in config if isinstance(config, list | tuple) else ():
        _check_names(item, source)


@contextmanager
def _allowed_parts_only(source: object) -> Iterator[None]:
    """Inside, a look-up finds an allowed class or nothing. Any config value can become a look-up."""
    look_up = Registry.get

    def guarded(registry: Registry, key: str) -> Any:
        if not (name := str(key).removeprefix("mmdet.")).isidentifier():
            raise _refusal(source, key)
        if (found := look_up(registry, key)) and not _is_allowed(name, found):
            raise _refusal(source, key)
        return found

    with (
        DefaultScope.overwrite_default_scope("mmdet"),
        replaced(Registry, "get", guarded),
        replaced(mmengine.registry.registry, "get_object_from_string", {}.get),
    ):
        yield


def build_trusted(config: Mapping) -> nn.Module:
    with DefaultScope.overwrite_default_scope("mmdet"):
        return revert_sync_batchnorm(MODELS.build(ConfigDict(copy.deepcopy(config))))


def build_safely(config: Mapping, source: object, is_detector: bool) -> nn.Module:
    _check_names(config, source)
    with _allowed_parts_only(source):
        found = MODELS.get(config["type"])
        if not (isinstance(found, type) and issubclass(found, BaseDetector if is_detector else nn.Module)):
            raise _refusal(source, config["type"])
        return build_trusted(config)
