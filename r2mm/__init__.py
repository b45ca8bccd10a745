"""SBDet and R2Net: rotation-equivariant detection and classification.

Importing this registers the models with timm and the components with mmdet. It is instant: each is loaded
when its library first asks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from r2mm import registration

if TYPE_CHECKING:
    from r2mm import layers
    from r2mm.inference.classifier import Classifier
    from r2mm.inference.detections import Detections
    from r2mm.inference.detector import Detector
    from r2mm.inference.export import export
    from r2mm.inference.fuse import fuse
    from r2mm.workflows.testing import test
    from r2mm.workflows.training import train

__all__ = ["Classifier", "Detections", "Detector", "export", "fuse", "layers", "test", "train"]
__version__ = "0.1.0"

_HOMES = {name: f"inference.{name.lower()}" for name in ("Classifier", "Detections", "Detector", "export", "fuse")}
_HOMES |= {"test": "workflows.testing", "train": "workflows.training"}

registration.install()


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module("r2mm.layers")
    if name in _HOMES:
        return getattr(import_module(f"r2mm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'r2mm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
