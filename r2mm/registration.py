"""Register our components with timm and OpenMMLab as each library is imported, and import none of them sooner.

A broken OpenMMLab install therefore shows at the first use of detection, and never blocks the classifiers.
A hook can run while one of its modules is itself importing that library. So a module below that another one
takes names from must not import mmdet's models, datasets, engine or evaluation at its top.
"""

# ruff: noqa: F401  (importing a module registers what it holds)
from wrapt import register_post_import_hook

from r2mm.openmmlab import ops_finder


def _classifiers(_: object) -> None:
    import r2mm.models.classifiers


def _conv_layers(_: object) -> None:
    import r2mm.openmmlab.conv_layers


def _models(_: object) -> None:
    import r2mm.openmmlab.classifier
    import r2mm.openmmlab.detector


def _datasets(_: object) -> None:
    import r2mm.openmmlab.datasets
    import r2mm.openmmlab.letterbox
    import r2mm.openmmlab.mosaic
    import r2mm.openmmlab.sampler
    import r2mm.openmmlab.transforms


def _engine(_: object) -> None:
    import r2mm.openmmlab.ema
    import r2mm.openmmlab.muon
    import r2mm.openmmlab.optimizer
    import r2mm.training.checkpointing
    import r2mm.training.hooks


def _metrics(_: object) -> None:
    import r2mm.evaluation.mmdet_metrics


HOOKS = {
    "timm": _classifiers,
    "mmcv.cnn": _conv_layers,
    "mmdet.datasets": _datasets,
    "mmdet.evaluation": _metrics,
    "mmdet.models": _models,
    "mmdet.engine": _engine,
}


def install() -> None:
    ops_finder.install()
    for library, hook in HOOKS.items():
        register_post_import_hook(hook, library)
