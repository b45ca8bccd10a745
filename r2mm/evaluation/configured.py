"""What a config adds to ``r2mm test``: its data, its model for a foreign checkpoint, or its own test loop."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from r2mm.checkpoints.files import ModelCard, load_weights, plain, read_checkpoint
from r2mm.errors import UserError
from r2mm.inference.loading import build_network, card_of
from r2mm.inference.runtimes import read_onnx
from r2mm.machine import choose_device
from r2mm.openmmlab.configs import AUTO, load_config, set_num_classes, task_of
from r2mm.openmmlab.datasets import training_data
from r2mm.openmmlab.device import use_device
from r2mm.training.attach import FOLDER_TYPES, datasets_of, has_masks, use_folder
from r2mm.training.cards import card_for
from r2mm.training.plan import plan_loaders
from r2mm.training.transfer import keep_class_width


def _with_options(card: ModelCard, options: Mapping[str, Any]) -> ModelCard:
    changed = Config(dict(model=card.model, input_size=card.input_size))
    changed.merge_from_dict({key: value for key, value in options.items() if key.partition(".")[0] in changed})
    card = replace(card, model=plain(changed.model), input_size=changed.input_size)
    if "tiling" in options or "tiling.scale" in options:
        scale, overlap = options.get("tiling.scale"), options.get("tiling.overlap", card.input_size // 5)
        return replace(card, tile_scale=scale, tile_overlap=overlap)
    return card


def _checked_card(cfg: Config, checkpoint: dict, source: Path, classes: Any) -> ModelCard:
    """The checkpoint's own card, which knows the run's options, once the config is seen to fit its weights."""
    own = card_of(checkpoint, source)
    if own and own.task != task_of(cfg):
        raise UserError(f"{source} was trained to {own.task}, but the config's model is to {task_of(cfg)}")
    classes = own.classes if own else checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", classes)
    if not classes:
        raise UserError(f"{source} does not name its classes: give them in the test data set's metainfo")
    set_num_classes(cfg.model, len(classes))
    keep_class_width(cfg, checkpoint["state_dict"])
    configured = card_for(cfg, classes)
    network = build_network(configured, cfg.filename)
    load_weights(getattr(network, "net", network), checkpoint["state_dict"], f"{source}, against the config,")
    if own and own.input_size != configured.input_size:
        print(f"input_size: {own.input_size}, as in training; --cfg-options input_size=... changes it", file=sys.stderr)
    return own or configured


def _own_test_loop(cfg: Config, checkpoint: Path, folder: Path, launcher: str) -> dict[str, Any]:
    from r2mm.training.runner import R2mmRunner

    for key in ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"):
        cfg[key] = None
    cfg.update(work_dir=str(folder), load_from=str(checkpoint), resume=False, launcher=launcher)
    cfg.setdefault("default_hooks", {})["checkpoint"] = None
    metrics = plain(R2mmRunner.from_cfg(cfg).test())
    aliases = {"AP": "coco/bbox_mAP", "AP50": "coco/bbox_mAP_50"}
    return {ours: metrics[theirs] for ours, theirs in aliases.items() if theirs in metrics} | metrics


def configured_test(
    path: Path,
    config: str | Path | None,
    data: str | Path | None,
    split: str | None,
    folder: Path,
    options: Mapping[str, Any],
    device: str | None,
    launcher: str,
) -> tuple[ModelCard | None, dict[str, Any], dict[str, Any] | None]:
    """The card to predict with and the test data set's config; or the metrics, if mmdet's loop had to run."""
    use_device(chosen := choose_device(device), launcher)
    checkpoint = None if path.suffix == ".onnx" else read_checkpoint(path)
    card, dataset = card_of(checkpoint, path) if checkpoint else read_onnx(path)[0], {}
    if config:
        cfg = load_config(config, options)
        if not cfg.get("test_dataloader"):
            raise UserError(f"{config} has no test_dataloader")
        if data:
            use_folder(cfg, data)
        if cfg.get("input_size") == AUTO:
            cfg.input_size = card.input_size if card else 640
        if cfg.get("tiling") == AUTO:
            cfg.tiling = None
        plan_loaders(cfg, chosen)
        datasets = datasets_of(cfg)
        dataset = datasets["test"]
        if dataset["type"] not in FOLDER_TYPES:
            if split not in (None, "test"):
                cfg.test_dataloader, cfg.test_evaluator = cfg.get(f"{split}_dataloader"), cfg.get(f"{split}_evaluator")
            if not cfg.test_evaluator:
                raise UserError(f"{config} has no evaluator for the split {split!r}")
            return None, dataset, _own_test_loop(cfg, path, folder, launcher)
        dataset["data_root"] = dataset.get("data_root") or datasets.get("train", {}).get("data_root")
        if checkpoint:
            card = _checked_card(cfg, checkpoint, path, dataset.get("metainfo", {}).get("classes"))
            if has_masks(cfg):
                splits = training_data(str(dataset["data_root"]), "detect").splits
                wanted = split or (dataset["split"] if dataset["split"] in splits else "val")
                dataset.update(split=wanted, metainfo=dict(classes=card.classes), intensity=card.intensity)
                return None, dataset, {"split": wanted, **_own_test_loop(cfg, path, folder, launcher)}
    return (_with_options(card, options) if card else None), dataset, None
