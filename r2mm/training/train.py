"""``r2mm train``: from a config and a folder to a run."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config

from r2mm.checkpoints.files import read_checkpoint
from r2mm.errors import UserError
from r2mm.machine import choose_device, keep_freed_memory
from r2mm.openmmlab.configs import load_config
from r2mm.openmmlab.datasets import training_data
from r2mm.openmmlab.device import use_device
from r2mm.text import printable
from r2mm.training.attach import use_folder
from r2mm.training.plan import plan
from r2mm.training.run_folder import LAST, choose_work_dir
from r2mm.training.runner import R2mmRunner
from r2mm.training.transfer import keep_class_width


def _set_hooks(cfg: Config, notes: list[str]) -> None:
    hooks = cfg.setdefault("default_hooks", {})
    by_epoch, stated = "max_iters" not in cfg.train_cfg, hooks.get("checkpoint") or {}
    if unused := sorted(set(stated) - {"type", "interval", "by_epoch"}):
        notes.append(f"checkpoints: a run keeps last.pth and best.pth, so {', '.join(unused)} has no effect")
    interval = stated.get("interval", 1 if by_epoch else 1000)
    hooks["checkpoint"] = dict(type="LastAndBestHook", interval=interval, by_epoch=by_epoch)
    hooks["runtime_info"] = dict(type="HistoryHook", interval=(hooks.get("logger") or {}).get("interval", 10))
    hooks["repeatable"] = dict(type="RepeatableHook")
    imports = cfg.setdefault("custom_imports", {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports["imports"] = list(dict.fromkeys(["r2mm", *imports]))


def build_runner(
    config: str | Path,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    resume: str | bool = False,
    amp: bool = False,
    options: Mapping[str, Any] | None = None,
    device: str | None = None,
    launcher: str = "none",
) -> R2mmRunner:
    """The runner for the arguments of ``r2mm train``, with everything checked and chosen."""
    cfg, chosen = load_config(config, options), choose_device(device)
    if not cfg.get("train_dataloader"):
        raise UserError(f"{config} has no train_dataloader")
    keep_freed_memory()
    use_device(chosen, launcher)
    training_data.cache_clear()
    if data:
        use_folder(cfg, data)
    if amp:
        cfg.optim_wrapper.pop("loss_scale", None)
        cfg.optim_wrapper.update(type="AutocastOptimWrapper", dtype="mixed")
    resume = resume or (cfg.get("resume", False) and (cfg.get("load_from") or True))
    folder, checkpoint = choose_work_dir(cfg, work_dir, resume)
    notes = [f"{folder} has no {LAST} yet, so training starts from the beginning"] if resume and not checkpoint else []
    cfg.update(work_dir=str(folder), launcher=launcher, resume=False)  # config.py describes the run, not this start
    try:
        if start := checkpoint or cfg.get("load_from"):
            keep_class_width(cfg, read_checkpoint(start)["state_dict"])
        labelled = plan(cfg, chosen, notes.append)
    except UserError:
        with suppress(OSError):
            folder.rmdir()  # if it is still empty
        raise
    _set_hooks(cfg, notes)

    runner = R2mmRunner.from_cfg(cfg)
    runner.held_out = labelled.held_out if labelled else []
    if checkpoint:
        runner._resume, runner._load_from = True, str(checkpoint)
    for note in notes:
        runner.logger.info(printable(note))
    return runner


def train(*args: Any, **kwargs: Any) -> Path:
    """Train with the arguments of ``build_runner``, and give the run's folder."""
    runner = build_runner(*args, **kwargs)
    runner.train()
    runner.logger.info(f"done: the checkpoints, curves and config are in {runner.work_dir}")
    return Path(runner.work_dir)
