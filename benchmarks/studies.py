"""The studies: each is one config, so data, epochs, augmentation and evaluator are the same for all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import study_data

PIPELINE = "train_dataloader.dataset.pipeline"
YOLOV8 = {
    "model.backbone.type": "YOLOv8Backbone",
    "model.backbone.equivariance": "none",
    "model.neck.type": "YOLOv8Neck",
}
STRICT = {"model.backbone.equivariance": "strict"}
# Each model is a set of changes to the study's config. A name stands for one of Ultralytics' own.
MODELS: dict[str, dict | str] = {
    "SBDet-n": {},
    "SBDet-n centered": {"model.backbone.centered": True},
    "SBDet-n strict": STRICT,
    "SBDet-n exact": {**STRICT, "model.backbone.centered": True, "model.bbox_head.type": "SBDetExactHead"},
    "SBDet-n plain": {"model.backbone.equivariance": "none"},
    "YOLOv8-n": YOLOV8,
    "YOLOv8-n with turns": {**YOLOV8, f"{PIPELINE}.2.turns": True},
    "YOLOv8-s": {**YOLOV8, "model.backbone.size": "s"},
    "YOLO26-n": "yolo26n",
    **{f"sigma {sigma}": {"model.backbone.sigma": sigma} for sigma in (0.1, 0.2, 0.4, 0.6, 0.8)},
    "R2Net-n": {},
    "R2Net-n plain": {"model.options.equivariance": "none"},
    "symnet_n": {"model.name": "symnet_n"},
}


@dataclass(frozen=True)
class Study:
    config: str
    seeds: dict[str, int]  # how many, for each model
    options: dict = field(default_factory=dict)
    prepare: Callable[[Path, Path], None] | None = None  # from the public data to the study's


def _schedule(size: int, batch: int, epochs: int) -> dict:
    return {"input_size": size, "tiling": None, "train_dataloader.batch_size": batch, "train_cfg.max_epochs": epochs}


CLASSIFIERS = dict.fromkeys(["R2Net-n", "R2Net-n plain", "symnet_n"], 1)
STUDIES = {
    "bccd": Study(
        "sbdet_n_bccd",
        dict.fromkeys(["SBDet-n", "SBDet-n exact", "YOLOv8-n"], 3)
        | dict.fromkeys(["SBDet-n centered", "SBDet-n strict", "SBDet-n plain"], 1)
        | dict.fromkeys(["YOLOv8-n with turns", "YOLOv8-s", "YOLO26-n"], 1),
    ),
    "digits": Study(
        "sbdet_n",
        dict.fromkeys(["SBDet-n", "SBDet-n centered", "SBDet-n exact", "YOLOv8-n"], 1),
        _schedule(128, 16, 16) | {f"{PIPELINE}.0.scale": 0.2, f"{PIPELINE}.0.mosaic": 0.0, f"{PIPELINE}.2.flip": 0.0},
        study_data.digit_scenes,
    ),
    "hit_uav": Study(
        "sbdet_n",
        dict.fromkeys(["SBDet-n", "SBDet-n exact", "YOLOv8-n", "YOLOv8-s"], 1),
        _schedule(192, 8, 16) | {"train_cfg.val_interval": 4},
        study_data.hit_uav_part,
    ),
    "mnist": Study("r2net_n_mnist", CLASSIFIERS),
    "rotated_mnist": Study("r2net_n_rotated_mnist", CLASSIFIERS),
    "cifar10": Study("r2net_n_cifar10", {"R2Net-n": 1}),
    "voc2007": Study("sbdet_n", {"SBDet-n": 1, "YOLOv8-n": 1}, _schedule(320, 32, 100)),
    "sigma": Study("sbdet_n", {name: 1 for name in MODELS if name.startswith("sigma")}, _schedule(320, 32, 100)),
}
