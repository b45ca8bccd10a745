"""SBDet and R2Net: rotation-equivariant detection and classification.

Importing this registers the models with timm and the components with mmdet. It is instant: each is loaded
when its library first asks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from r2mm.compat import registration

if TYPE_CHECKING:
    from r2mm import layers
    from r2mm.deploy.fuse import fuse
    from r2mm.deploy.predictors import Classifier, Detector

__all__ = ["Classifier", "Detector", "fuse", "layers"]
__version__ = "0.1.0"

_HOMES = {"Classifier": "deploy.predictors", "Detector": "deploy.predictors", "fuse": "deploy.fuse"}

registration.install()


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module("r2mm.layers")
    if name in _HOMES:
        return getattr(import_module(f"r2mm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'r2mm' has no attribute {name!r}")
