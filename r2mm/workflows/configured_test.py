"""What a config adds to ``r2mm test``: its data, its test settings and metrics, or mmdet's own loop."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine import Config, DefaultScope
from mmengine.evaluator import Evaluator

from r2mm.checkpoints.card import ModelCard, plain
from r2mm.checkpoints.files import read_checkpoint
from r2mm.errors import UserError
from r2mm.evaluation.mmdet_metrics import as_data_samples, further_scores, give_labels
from r2mm.inference.loading import card_of, has_our_head, network_with
from r2mm.inference.runtimes import Runtime, open_model, read_onnx, runtime_for
from r2mm.machine import choose_device
from r2mm.models.heads.boxes import nms_settings
from r2mm.openmmlab.configs import AUTO, FOLDER_TYPES, datasets_of, dicts_in, load_config, merge_options, task_of
from r2mm.openmmlab.datasets import READINGS, remember, subset
from r2mm.openmmlab.device import use_device
from r2mm.openmmlab.transforms import bands_from
from r2mm.structures.bands import parse_bands
from r2mm.structures.inputs import ModelInput
from r2mm.training.planning import describe_machine
from r2mm.training.planning.card import card_for, model_input
from r2mm.training.planning.data import describe_images, fit_model, use_folder
from r2mm.training.planning.facts import our_head
from r2mm.training.planning.schedule import plan_workers
from r2mm.training.planning.sizes import stated_tiling
from r2mm.training.runner import R2mmRunner
from r2mm.training.transfer import check_same_network
from r2mm.training.validation import suits_our_predictor

_WITHOUT_A_CONFIG = ("model", "input_size", "tiling", "bands", "test_evaluator", "work_dir")


def _config_of(card: ModelCard, options: Mapping[str, Any]) -> Config:
    if unknown := [key for key in options if key.partition(".")[0] not in _WITHOUT_A_CONFIG]:
        raise UserError(f"without a config, only {', '.join(_WITHOUT_A_CONFIG)} can be set, not {unknown[0]}")
    model = card.model if card.task == "detect" else dict(card.model, type="TimmClassifier")
    cfg = Config(
        dict(model=model, input_size=AUTO, tiling=AUTO, test_dataloader=dict(dataset=dict(type=FOLDER_TYPES[0])))
    )
    merge_options(cfg, options)
    return cfg


def _settle_input(cfg: Config, trained: ModelInput) -> None:
    """What the config leaves open is as in training, and what it states is obeyed."""
    tiling, size = stated_tiling(cfg), cfg.get("input_size")
    if tiling and tiling["scale"] == AUTO and (not trained.scale or size not in (None, AUTO, trained.size)):
        tiling = None
    cfg.tiling = tiling and {key: getattr(trained, key) if value == AUTO else value for key, value in tiling.items()}
    if size == AUTO or (cfg.tiling and not size):
        cfg.input_size = trained.size


def _asks_for_mmdets_loop(cfg: Config, own: ModelCard | None) -> bool:
    """Ours knows no other loop, calls no hooks, and chooses a stock detector's ``nms_pre`` itself."""

    def candidates(model: Mapping) -> list:
        return [part.get("nms_pre") for part in dicts_in(model.get("test_cfg")) if "score_thr" in part]

    hooks = [HOOKS.get(hook["type"]) for hook in cfg.get("custom_hooks") or () if "EMAHook" not in str(hook["type"])]
    return bool(
        not suits_our_predictor(cfg, "test")
        or (cfg.get("test_cfg") or {}).get("type", "TestLoop") != "TestLoop"
        or (cfg.get("default_hooks", {}).get("visualization") or {}).get("draw")
        or any("_test" in name for hook in filter(None, hooks) for name in vars(hook))
        or (own and not has_our_head(cfg.model) and candidates(cfg.model) != candidates(own.model))
    )


class ConfiguredTest:
    """The checkpoint's card, with what the config and the options state in its place."""

    def __init__(
        self,
        path: Path,
        config: str | Path | None,
        data: str | Path | None,
        options: Mapping[str, Any],
        device: str | None,
        launcher: str,
    ) -> None:
        self.path, self.device, self.launcher, self.trusted = path, choose_device(device), launcher, bool(config)
        self.named_device = device
        self.checkpoint = None if path.suffix == ".onnx" else read_checkpoint(path)
        own = card_of(self.checkpoint, path) if self.checkpoint else read_onnx(path)[0]
        if not (config or own):
            raise UserError(f"{path} does not describe its model: give its config too")
        self.cfg = cfg = load_config(config, options) if config or not own else _config_of(own, options)  # type: ignore[arg-type]
        if not cfg.get("test_dataloader"):
            raise UserError(f"{config} has no test_dataloader")
        if own and own.task != task_of(cfg):
            raise UserError(f"{path} was trained to {own.task}, but the config's model is to {task_of(cfg)}")
        use_device(self.device, launcher, cfg.get("env_cfg", {}).get("dist_cfg"))
        READINGS.clear()
        if data:
            use_folder(cfg, data, keep_all_metrics=True)
        datasets = datasets_of(cfg)
        self.dataset = datasets["test"]
        self.reads_a_folder = self.dataset["type"] in FOLDER_TYPES
        if self.reads_a_folder:
            self.dataset["data_root"] = self.dataset.get("data_root") or datasets.get("train", {}).get("data_root")
        self.only_dumps = any(metric.get("format_only") for metric in dicts_in(cfg.get("test_evaluator")))
        self.needs_mmdets_loop = _asks_for_mmdets_loop(cfg, own)
        if self.needs_mmdets_loop and not (self.checkpoint and config):
            cause = f"only mmdet's own loop can obey {config or ', '.join(options)}"
            raise UserError(f"{cause}, and it needs a config and a checkpoint, not an export")
        self.card = self._card(own, config)

    def _card(self, own: ModelCard | None, config: object) -> ModelCard:
        cfg, stored = self.cfg, self.checkpoint or {}
        named = stored.get("meta", {}).get("dataset_meta", self.dataset.get("metainfo", {})).get("classes", ())
        classes, trained = list(own.classes if own else named), own.input if own else ModelInput(640)
        bands, box_type = trained.bands, own.box_type if own else getattr(our_head(cfg.model), "BOX_TYPE", "upright")
        if cfg.get("bands") not in (None, AUTO):
            bands = replace(bands, chosen=parse_bands(cfg.bands))
        if stated_range := self.dataset.get("intensity"):
            bands = replace(bands, intensity=bands_from(dict(count=bands.count), stated_range).intensity)
        if cfg.get("boxes") not in (None, AUTO, box_type):
            raise UserError(f"the config has {cfg.boxes} boxes, but {self.path} gives {box_type} ones")
        if self.reads_a_folder:
            if not classes:
                raise UserError(f"{self.path} does not name its classes: give them in the test data set's metainfo")
            if config:
                fit_model(cfg, len(classes), bands, box_type, stored.get("state_dict"))
                describe_images(cfg, bands, classes, box_type)
        _settle_input(cfg, trained)
        stated = model_input(cfg, bands)
        sizes = {key: getattr(stated, key) for key in ("size", "short_side", "scale")}
        if not config and stated.size == trained.size:
            sizes["short_side"] = trained.short_side
        if own and sizes != {key: getattr(trained, key) for key in sizes}:
            now, then = (f"scale {one.scale:g}" if one.scale else f"{one.size} px" for one in (stated, trained))
            print(f"testing at {now}, as configured; training had {then}", file=sys.stderr)
        described = replace(trained, bands=bands, **sizes, overlap=stated.overlap if stated.scale else trained.overlap)
        if not config:  # then nothing is trusted, and the network is built as from any file
            assert own
            model = {key: value for key, value in plain(cfg.model).items() if own.task == "detect" or key != "type"}
            card = replace(own, model=model, input=described)
        else:
            card = card_for(cfg, classes, described)
        if not own:
            return card
        check_same_network(own.model, card.model, self.path)
        model = card.model
        if card.task == "classify":  # timm's checkpoints bring their mean and std
            model |= {key: own.model[key] for key in ("mean", "std") if key in own.model}
        if card.task == "detect" and has_our_head(model):
            nms_settings(model.get("test_cfg"))
            if "data_preprocessor" in own.model:
                model.setdefault("data_preprocessor", own.model["data_preprocessor"])
        if not self.checkpoint and card.model.get("data_preprocessor") != own.model.get("data_preprocessor"):
            raise UserError(f"{self.path} has its data_preprocessor built in, and the config's differs")
        return replace(own, model=model, input=card.input)

    def subset(self, data: Any, split: Any) -> Any:
        return subset(data, split, self.dataset.pop("indices", None))

    def open(self, runtime: str | None, half: bool | None) -> tuple[ModelCard, Runtime]:
        half = half if half is not None else (self.cfg.get("test_cfg") or {}).get("fp16") or None
        if not self.checkpoint or runtime not in (None, "torch"):
            return self.card, open_model(self.path, self.named_device, runtime, half)[1]
        source = f"{self.path}, against the config," if self.trusted else self.path
        network = network_with(self.card, self.checkpoint["state_dict"], source, self.trusted)
        return self.card, runtime_for(network, self.card, self.device, half)

    def further_scores(self, data: Any, samples: Sequence, found: Sequence) -> dict[str, Any]:
        """Those of the config's ``test_evaluator``."""
        try:
            with DefaultScope.overwrite_default_scope("mmdet"):
                evaluator = Evaluator(self.cfg.get("test_evaluator") or [])
        except (KeyError, TypeError, AssertionError) as error:
            raise UserError(f"cannot build the config's test_evaluator: {error}") from None
        evaluator.dataset_meta = dict(classes=data.classes)
        give_labels(evaluator, data, samples)
        return plain(further_scores(evaluator, as_data_samples(samples, found), len(samples)))

    def run_mmdets_loop(self, split: str | None, data: Any, chosen: Any, folder: Path, half: bool) -> dict[str, Any]:
        """``chosen`` is the split of ``data``, where the config reads a folder."""
        cfg = self.cfg
        if self.reads_a_folder:
            remember(self.dataset["data_root"], replace(data, splits={"test": chosen}))
            self.dataset["split"] = "test"
        elif split not in (None, "test"):
            cfg.test_dataloader, cfg.test_evaluator = cfg.get(f"{split}_dataloader"), cfg.get(f"{split}_evaluator")
        if not cfg.get("test_evaluator"):
            raise UserError(f"{cfg.filename} has no evaluator for the split {split!r}")
        plan_workers(cfg, describe_machine(self.device))
        for key in ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"):
            cfg[key] = None
        cfg.update(work_dir=str(folder), load_from=str(self.path), resume=False, launcher=self.launcher)
        cfg.test_cfg.update(dict(fp16=True) if half else {})
        cfg.setdefault("default_hooks", {})["checkpoint"] = None
        metrics = plain(R2mmRunner.from_cfg(cfg).test())
        aliases = {"AP": "coco/bbox_mAP", "AP50": "coco/bbox_mAP_50"}
        return {ours: metrics[theirs] for ours, theirs in aliases.items() if theirs in metrics} | metrics
