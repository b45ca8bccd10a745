"""Point a config at a labelled folder: its loaders, classes, metric and detection limits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict

from r2mm.data.images import measure_intensity
from r2mm.errors import UserError
from r2mm.evaluation.scoring import detection_limits
from r2mm.openmmlab.configs import LOADERS, dicts_in, innermost_dataset, of_type, set_num_classes, task_of
from r2mm.openmmlab.datasets import training_data

FOLDER_TYPES = ("DetectionFolder", "ClassificationFolder")
Say = Callable[[str], None]


def datasets_of(cfg: Config) -> dict[str, Any]:
    """The innermost data set config of each loader that there is, by 'train', 'val' and 'test'."""
    return {name.partition("_")[0]: innermost_dataset(cfg[name]) for name in LOADERS if cfg.get(name)}


def has_masks(cfg: Config) -> bool:
    return any(step.get("with_mask") for step in of_type(cfg.get("train_dataloader"), "LoadAnnotations"))


def use_folder(cfg: Config, root: str | Path) -> None:
    """Replace the config's data, whichever data set class it named, and keep its pipelines."""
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
                # CocoMetric takes the masks from the images' records when it has no file.
                masks = [dict(type="CocoMetric", metric="segm", collect_device="gpu")] if has_masks(cfg) else []
                cfg[f"{split}_evaluator"] = [dict(type="DetectionMetric"), *masks]
                for step in of_type(dataset, "PackDetInputs") if masks else ():
                    step["meta_keys"] = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
        dataset["data_root"] = str(root)


def attach_data(cfg: Config, say: Say) -> Any:
    """Read and check the config's folder, and fit the config to it. ``None`` if it has mmdet's own data sets."""
    datasets = datasets_of(cfg)
    if datasets["train"]["type"] not in FOLDER_TYPES:
        return None
    if not datasets["train"].get("data_root"):
        raise UserError("this config needs data: give --data DIR")
    for dataset in datasets.values():
        dataset["data_root"] = str(
            Path(dataset.get("data_root") or datasets["train"]["data_root"]).expanduser().absolute()
        )
    data = training_data(datasets["train"]["data_root"], task_of(cfg))
    stated = next(filter(None, (d.get("metainfo", {}).get("classes") for d in datasets.values())), None)
    data = data.with_classes([stated] if isinstance(stated, str) else stated) if stated else data
    say(
        f"data: {data.root}, {data.layout.upper()} layout; "
        + ", ".join(f"{k} {len(v)} images" for k, v in data.splits.items())
    )
    for problem in data.problems:
        say(f"data: {problem}")
    if data.held_out:
        say(f"data: it has no validation split, so {len(data.held_out)} images are held out; held_out.txt lists them")
    say(f"classes: {len(data.classes)}, from the {'config' if stated else 'data'}: {', '.join(data.classes[:20])}")
    set_num_classes(cfg.model, len(data.classes))

    for name in set(datasets) - {"train"}:
        if datasets[name]["split"] == "test" and not len(data.splits.get("test", ())):
            datasets[name]["split"] = "val"
            if name == "val":  # which training must then leave alone
                datasets["train"]["split"] = "train"
    train = data.split(datasets["train"]["split"])
    if task_of(cfg) == "detect" and not any(len(sample.boxes) for sample in train):
        raise UserError(f"{data.root} has no boxes to train on")
    if has_masks(cfg) and any(len(sample.boxes) and not all(sample.masks or [None]) for sample in train):
        raise UserError(f"this config trains on masks, which some boxes in {data.root} lack")
    paths = [sample.path for sample in train] if task_of(cfg) == "detect" else train.images
    intensity = datasets["train"].get("intensity") or (measure_intensity(paths) if isinstance(paths, list) else None)
    if intensity:
        say(
            f"intensity: the images are deeper than 8 bits; {intensity[0]:g} becomes 0 and {intensity[1]:g} becomes 255"
        )
    for dataset in datasets.values():
        dataset["metainfo"] = {**dataset.get("metainfo", {}), "classes": list(data.classes)}
        if intensity:
            dataset["intensity"] = intensity
    if intensity and "pipeline" in datasets.get("test", {}) and not of_type(datasets["test"], "LoadImage"):
        datasets["test"]["pipeline"].insert(1, dict(type="LoadImage", intensity=intensity))  # for mmdet's APIs
    for hook in of_type(cfg.get("custom_hooks"), "PipelineSwitchHook"):
        for step in of_type(hook, "LoadImageFromFile"):
            step.clear()
            step.update(type="LoadImage", intensity=intensity)
    return data


def raise_detection_limits(cfg: Config, data: Any, say: Say) -> None:
    scored, kept = detection_limits([sample for split in data.splits.values() for sample in split])
    if scored > 100:
        say(f"detections: the images are dense, so up to {kept} are kept per image")
        for settings in dicts_in(cfg.model.get("test_cfg")):
            for key, needed in (("max_per_img", kept), ("nms_pre", 10 * kept)):
                if key in settings:
                    settings[key] = max(settings[key], needed)
