"""``r2mm train``: from a folder, and perhaps a config, to a run."""

from collections.abc import Mapping, Sequence
from logging import FileHandler
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from r2mm.checkpoints.files import locate, read_checkpoint
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError
from r2mm.inference.loading import build_network, card_of, has_our_head, import_user_modules, without_loading
from r2mm.machine import choose_device, keep_freed_memory
from r2mm.models.detector import for_box_type
from r2mm.openmmlab.configs import AUTO, load_config, merge_options, refuse_unread
from r2mm.openmmlab.datasets import READINGS, training_data
from r2mm.openmmlab.device import use_device
from r2mm.structures.boxes import BOX_TYPES
from r2mm.training.checkpointing import LastAndBestHook
from r2mm.training.planning import Start, describe_machine, plan, survey
from r2mm.training.planning.data import use_folder
from r2mm.training.planning.facts import data_root
from r2mm.training.run_folder import CONFIG, LAST, RunFolder, is_a_run, planned_epochs
from r2mm.training.runner import R2mmRunner


def _recipe_for_weights(source: str, options: Mapping[str, Any]) -> Config:
    """The recipe for your own data, around the checkpoint's model."""
    card = card_of(read_checkpoint(source), source)
    if not card or not (card.task == "classify" or has_our_head(card.model)):
        raise UserError(f"{source} is not one of r2mm's own models: give its config too")
    build_network(card, source)  # refuses what a file may not ask for, as a config is built unchecked
    model = without_loading(card.model)
    if card.task == "classify":
        cfg = load_config("r2net_n", {"input_size": card.input.size})
        kept = {key: value for key, value in model["options"].items() if key != "in_chans" or value == 1}
        cfg.model.update(name=model["name"], options=kept)
    else:
        size = card.model["backbone"].get("size")
        name = "sbdet_t_exact" if size == "t" else "sbdet_n_exact" if card.exact else "sbdet_n"
        cfg = load_config(name)
        cfg.model = {**model, "test_cfg": cfg.model.test_cfg}
        cfg.model.backbone.pop("in_channels", None)
        cfg.model.bbox_head.type = for_box_type(cfg.model.bbox_head.type, "upright")  # the labels decide anew
    refuse_unread(cfg, "the recipe", options)
    merge_options(cfg, options)
    return cfg


def _default_recipe(data: str | Path | None, options: Mapping[str, Any], device: torch.device) -> tuple[Config, str]:
    """And the reason for it."""
    if not data:
        raise UserError("give the data to train on, --data DIR, or a config that names it")
    if source := options.get("load_from"):
        return _recipe_for_weights(source, options), f"that of {source}"
    boxes = options.get("boxes") if options.get("boxes") in BOX_TYPES else None
    if not isinstance(training_data(str(Path(data).expanduser().absolute()), None, boxes), LabelledImages):
        return load_config("r2net_n", options), "r2net_n, a classifier, as each image has one class"
    if device.type == "cuda":
        return load_config("sbdet_n_exact", options), "sbdet_n_exact, as there is a GPU"
    return load_config("sbdet_t_exact", options), "sbdet_t_exact, the small exact detector, which suits a CPU"


def _start(cfg: Config, folder: RunFolder) -> Start | None:
    if not (source := folder.checkpoint or cfg.get("load_from")):
        return None
    checkpoint, run, resumes = read_checkpoint(path := locate(source)), path.parent, bool(folder.checkpoint)
    return Start(card_of(checkpoint, source), checkpoint, resumes, run, planned_epochs(run) if resumes else None)


def build_runner(
    config: str | Path | None = None,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    resume: str | Path | bool = False,
    amp: bool = False,
    options: Mapping[str, Any] | None = None,
    device: str | None = None,
    launcher: str = "none",
) -> R2mmRunner:
    """The runner, with everything checked and chosen, and its folder locked."""
    chosen, options, notes = choose_device(device), options or {}, []
    READINGS.clear()
    run = work_dir if isinstance(resume, bool) or resume == AUTO else Path(resume).parent
    if not config and resume and run and is_a_run(Path(run)) and (not data or (Path(run) / LAST).is_file()):
        config = Path(run) / CONFIG
    if config:
        cfg = load_config(config, options)
    else:
        cfg, reason = _default_recipe(data, options, chosen)
        notes.append(f"model: {reason}; `r2mm config` lists the others")
    if not cfg.get("train_dataloader"):
        raise UserError(f"{config} has no train_dataloader")
    keep_freed_memory()
    use_device(chosen, launcher, cfg.get("env_cfg", {}).get("dist_cfg"))
    if data:
        use_folder(cfg, data)
    if amp:
        cfg.optim_wrapper.pop("loss_scale", None)
        cfg.optim_wrapper.update(type="AutocastOptimWrapper", dtype="mixed")
    resume = resume or (cfg.get("resume", False) and (cfg.get("load_from") or True))
    cfg.resume = False  # the config describes the run, and not this start
    folder = RunFolder(cfg, data_root(cfg), work_dir, resume in (True, AUTO) or (bool(resume) and str(resume)))
    try:
        if resume and not folder.checkpoint:
            notes.append(f"{folder.path} has no {LAST} yet, so training starts from the beginning")
        cfg.update(work_dir=str(folder.path), launcher=launcher)
        start = _start(cfg, folder)
        planned = plan(cfg, survey(cfg, start), describe_machine(chosen), start)
        planned.notes[:0] = notes
        return R2mmRunner.for_plan(planned, folder)
    except BaseException:
        folder.release()
        raise


def train(
    config: str | Path | None = None,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    *,
    resume: str | Path | bool = False,
    load_from: str | Path | None = None,
    boxes: str | None = None,
    bands: str | Sequence[int] | None = None,
    amp: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    imports: str | Sequence[str] = (),
    device: str | None = None,
    launcher: str = "none",
) -> Path:
    """Train a detector or a classifier, and give the run's folder.

    Args:
        config: A file, or the name of a packaged one. By default the model suits the data and the machine.
        data: A labelled folder, in place of the config's data.
        work_dir: By default a new folder under ``work_dirs``.
        resume: Continue the run, or this checkpoint of it.
        load_from: Weights to fine-tune.
        boxes: ``'upright'`` or ``'oriented'``. By default as the labels are.
        bands: Those to train on, counted from 1. By default all.
        amp: Mixed precision, even where the hardware gains nothing.
        cfg_options: Settings that override the config's, as in ``{"train_cfg.max_epochs": 20}``.
        imports: Modules that register your own parts.
    """
    import_user_modules(imports)
    flags = dict(load_from=load_from and str(load_from), boxes=boxes, bands=bands)
    options = {**(cfg_options or {}), **{key: value for key, value in flags.items() if value is not None}}
    runner = build_runner(config, data, work_dir, resume, amp, options, device, launcher)
    runner.train()
    saver, score = next(hook for hook in runner.hooks if isinstance(hook, LastAndBestHook)), ""
    if "score" in (best := saver.best):
        when = f"epoch {best['epoch']}" if saver.by_epoch else f"step {best['iter']}"
        score = f"best {best.get('metric', 'score')} {best['score']:.3f}, at {when}; "
    runner.logger.info(f"done: {score}the checkpoints, curves and config are in {runner.work_dir}")
    for handler in [one for one in runner.logger.handlers if isinstance(one, FileHandler)]:
        runner.logger.removeHandler(handler)  # mmengine would go on logging whatever this process does next
        handler.close()
    return Path(runner.work_dir)
