"""Tell timm and OpenMMLab's registries where our components are, without importing any of them.

A broken OpenMMLab install therefore shows at the first use of detection, and never blocks the classifiers.
"""

import sys
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from r2mm.openmmlab import ops_finder

LOCATIONS = {
    "mmengine.registry": {"MODELS": ["r2mm.openmmlab.conv_layers"]},
    "mmdet.registry": {
        "MODELS": ["r2mm.openmmlab.conv_layers", "r2mm.openmmlab.detector", "r2mm.openmmlab.classifier"],
        "DATASETS": ["r2mm.openmmlab.datasets"],
        "DATA_SAMPLERS": ["r2mm.openmmlab.sampler"],
        "TRANSFORMS": ["r2mm.openmmlab.transforms", "r2mm.openmmlab.mosaic"],
        "HOOKS": ["r2mm.training.hooks", "r2mm.openmmlab.ema"],
        "METRICS": ["r2mm.training.metrics"],
        "OPTIM_WRAPPERS": ["r2mm.openmmlab.optimizer"],
        "OPTIM_WRAPPER_CONSTRUCTORS": ["r2mm.openmmlab.optimizer"],
    },
}


def _add_locations(registries: ModuleType) -> None:
    for name, modules in LOCATIONS[registries.__name__].items():
        registry = getattr(registries, name)
        registry._locations = [*registry._locations, *modules]
        registry._imported = False  # so that its next look-up imports them


def _register_classifiers(_: ModuleType) -> None:
    if "r2mm.models" not in sys.modules:
        import_module("r2mm.models")


def install() -> None:
    ops_finder.install()
    register_post_import_hook(_register_classifiers, "timm")
    for name in LOCATIONS:
        register_post_import_hook(_add_locations, name)
