"""Point a config at a labelled folder, and fit its loaders and its model to what is there."""

from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict

from r2mm.checkpoints.files import State
from r2mm.data.samples import first_few
from r2mm.errors import UserError
from r2mm.evaluation.scoring import detections_to_keep
from r2mm.inference.loading import has_our_head
from r2mm.models.detector import for_box_type
from r2mm.openmmlab.configs import (
    FOLDER_TYPES,
    LOADERS,
    datasets_of,
    dicts_in,
    has_masks,
    of_type,
    set_num_classes,
    task_of,
)
from r2mm.structures.bands import Bands
from r2mm.structures.boxes import BOX_TYPES
from r2mm.training.planning.facts import Say, Survey, our_head

_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")


def _metrics_for_a_folder(stated: Any, keep_all: bool) -> list:
    """Ours first, as it chooses the best epoch."""
    metrics: list[dict] = [dict(type="DetectionMetric")]
    for metric in stated if isinstance(stated, list | tuple) else [stated] if stated else []:
        own = {key: value for key, value in metric.items() if value and key not in ("ann_file", "_scope_")}
        if own.get("type") != "DetectionMetric" and (keep_all or own != dict(type="CocoMetric", metric="bbox")):
            metrics.append(own | (dict(collect_device="gpu") if own.get("type") == "CocoMetric" else {}))
    return metrics


def use_folder(cfg: Config, root: str | Path, keep_all_metrics: bool = False) -> None:
    """Replace the config's data, whichever data set class it named, and keep its pipelines.

    By default a ``CocoMetric`` that would only repeat our scores is left out.
    """
    for name in LOADERS:  # mmdet's configs often bind one dict to two names
        if cfg.get(name):
            cfg[name] = ConfigDict(cfg[name].to_dict())
            for wrapper in of_type(cfg[name], "ConcatDataset"):
                del wrapper["datasets"][1:]
    for split, dataset in datasets_of(cfg).items():
        if dataset["type"] not in FOLDER_TYPES:
            kept = {key: dataset[key] for key in ("pipeline", "metainfo", "indices", "test_mode") if key in dataset}
            dataset.clear()
            dataset.update(kept, type="DetectionFolder", split=split)
            if split != "train":
                cfg[f"{split}_evaluator"] = _metrics_for_a_folder(cfg.get(f"{split}_evaluator"), keep_all_metrics)
        dataset["data_root"] = str(root)


def fit_model(cfg: Config, classes: int, bands: Bands, box_type: str, weights: State | None) -> None:
    """``weights`` are those that it will load."""
    set_num_classes(cfg.model, classes)
    if task_of(cfg) == "classify":
        if bands.channels != 3:
            cfg.model.setdefault("options", {})["in_chans"] = bands.channels
        return
    if bands.channels != 3:
        if not has_our_head(cfg.model):
            raise UserError(f"{cfg.model.type} takes 3 bands, and the images have {bands.count}: choose with --bands")
        cfg.model.backbone["in_channels"] = bands.channels
    if head := our_head(cfg.model):
        cfg.model.bbox_head["type"] = for_box_type(head.__name__, box_type)
        if "nms" in (cfg.model.get("test_cfg") or {}):  # a small turn takes much from a thin box's overlap
            cfg.model.test_cfg.nms.setdefault("iou_threshold", 0.5 if BOX_TYPES[box_type].TURNS_FREELY else 0.7)
        # The class towers are wider for more classes, so they need the checkpoint's width to load.
        if (scale := (weights or {}).get("bbox_head.class_towers.0.0.norm.bn.weight")) is not None:
            cfg.model.bbox_head.setdefault("class_width", len(scale))


def describe_images(cfg: Config, bands: Bands, classes: list[str], box_type: str) -> None:
    """In every data set, and in every step that reads an image."""
    reading: dict[str, Any] = dict(intensity=bands.intensity) if bands.intensity else {}
    if (bands.count, bands.chosen) != (3, None):
        reading["bands"] = dict(count=bands.count, channels=bands.channels, chosen=bands.chosen)
    for name, dataset in datasets_of(cfg).items():
        dataset.pop("bands", None)
        dataset.update(reading, metainfo={**dataset.get("metainfo", {}), "classes": classes})
        dataset.update(dict(boxes=box_type) if task_of(cfg) == "detect" else dict(channels=bands.channels))
        if name == "test" and "pipeline" in dataset:  # mmdet's APIs take this pipeline alone, and swap its first step
            first, *others = (step for step in dataset["pipeline"] if step["type"] != "LoadImage")
            dataset["pipeline"] = [first, *([dict(type="LoadImage", **reading)] if reading else []), *others]
        # mmdet's own tools give a CocoMetric that has no file its labels this way.
        for step in of_type(dataset, "PackDetInputs") if of_type(cfg.get(f"{name}_evaluator"), "CocoMetric") else ():
            step["meta_keys"] = tuple(dict.fromkeys([*step.get("meta_keys", _META_KEYS), "instances"]))
    for hook in of_type(cfg.get("custom_hooks"), "PipelineSwitchHook"):
        for step in of_type(hook, "LoadImageFromFile", "LoadImage"):
            step.clear()
            step.update(type="LoadImage", **reading)


def _check_labels(cfg: Config, found: Survey, say: Say) -> None:
    data = found.data
    train = data.split(found.splits["train"])
    if not any(len(sample.counted) for sample in train):
        raise UserError(f"{data.root} has no boxes to train on")
    if cfg.get("val_cfg") is not None and not any(len(sample.counted) for sample in data.split(found.splits["val"])):
        raise UserError(f"the validation images of {data.root} have no boxes, so no epoch could be scored or chosen")
    if has_masks(cfg) and any(len(sample) and not all(sample.masks or [None]) for sample in train):
        raise UserError(f"this config trains on masks, which some boxes in {data.root} lack")
    if unseen := [name for name, count in zip(data.classes, data.class_counts(train), strict=True) if not count]:
        say(f"classes: no training image shows {first_few(unseen, 10)}, so the model cannot find them")


def _describe(found: Survey, say: Say) -> None:
    data, bands = found.data, found.bands
    sizes = ", ".join(f"{name} {len(split)} images" for name, split in data.splits.items())
    say(f"data: {data.root}, {data.layout.upper()} layout; {sizes}")
    for problem in data.problems:
        say(f"data: {problem}")
    if data.held_out:
        say(f"data: it has no validation split, so {len(data.held_out)} images are held out; held_out.txt lists them")
    say(f"classes: {len(data.classes)}: {', '.join(data.classes[:20])}")
    if bands.count != 3 or bands.chosen:
        say(f"bands: {', '.join(map(str, bands.chosen or range(1, bands.count + 1)))}")
    if bands.intensity:
        ranges = ", ".join(f"{low:g} to {high:g}" for low, high in dict.fromkeys(bands.intensity))
        say(f"intensity: the images are deeper than 8 bits; the network's range is {ranges}")


def attach_data(cfg: Config, found: Survey, weights: State | None, say: Say) -> None:
    data, box_type = found.data, getattr(found.data, "box_type", "upright")
    _describe(found, say)
    root = datasets_of(cfg)["train"]["data_root"]
    for name, dataset in datasets_of(cfg).items():
        own = Path(dataset.get("data_root") or root).expanduser().absolute()
        dataset.update(data_root=str(own), split=found.splits[name])
    describe_images(cfg, found.bands, list(data.classes), box_type)
    fit_model(cfg, len(data.classes), found.bands, box_type, weights)
    cfg.pop("bands", None)
    cfg.update({"bands": found.bands.chosen} if found.bands.chosen else {})
    if task_of(cfg) == "classify":
        return
    _check_labels(cfg, found, say)
    cfg.boxes = box_type
    if box_type != "upright":
        say(f"boxes: {box_type}; --boxes upright trains on the upright box around each")
    samples = [sample for split in data.splits.values() for sample in split]
    for settings in dicts_in(cfg.model.get("test_cfg")):
        if (kept := detections_to_keep(samples, limit := settings.get("max_per_img", 0))) != limit:
            say(f"detections: the images are dense, so up to {kept} are kept per image")
            settings.update({key: max(settings[key], 10 * kept) for key in settings if key == "nms_pre"})
            settings["max_per_img"] = kept
