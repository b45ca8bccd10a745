"""``r2mm train``: from a config and a folder to a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, broadcast_object_list, is_main_process

from r2mm.checkpoint import read_checkpoint
from r2mm.compat.device import use_device
from r2mm.data.datasets import training_data
from r2mm.engine.attach import use_folder
from r2mm.engine.configs import load_config
from r2mm.engine.hooks import BEST, LAST
from r2mm.engine.plan import plan
from r2mm.engine.runner import R2mmRunner
from r2mm.engine.transfer import keep_class_width
from r2mm.errors import UserError
from r2mm.folders import new_folder, newest_folder
from r2mm.machine import choose_device, keep_freed_memory
from r2mm.text import printable


def _choose_work_dir(cfg: Config, given: str | Path | None, resume: bool) -> Path:
    """A folder that holds no other run's results. The main process decides."""
    base = Path(given or cfg.get("work_dir") or Path("work_dirs") / Path(cfg.filename).stem)
    chosen: list[Any] = [None]
    if is_main_process():
        if given:
            chosen = [None if not resume and any((base / name).exists() for name in (LAST, BEST)) else base]
        else:
            chosen = [newest_folder(base) if resume else new_folder(base)]
    broadcast_object_list(chosen)
    if chosen[0] is None:
        raise UserError(f"{base} holds an earlier run: continue it with --resume, or choose another --work-dir")
    return chosen[0]


def _set_hooks(cfg: Config) -> None:
    hooks = cfg.setdefault("default_hooks", {})
    by_epoch = "max_iters" not in cfg.train_cfg
    interval = (hooks.get("checkpoint") or {}).get("interval", 1 if by_epoch else 1000)
    hooks["checkpoint"] = dict(type="LastAndBestHook", interval=interval, by_epoch=by_epoch)
    hooks["runtime_info"] = dict(type="HistoryHook", interval=(hooks.get("logger") or {}).get("interval", 10))
    hooks["repeatable"] = dict(type="RepeatableHook")
    imports = cfg.setdefault("custom_imports", {}).get("imports", [])
    cfg.custom_imports["imports"] = list(dict.fromkeys(["r2mm", *([imports] if isinstance(imports, str) else imports)]))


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
    if cfg.get("load_from"):
        resume = resume or (cfg.get("resume") and cfg.load_from)
    if cfg.get("load_from") and not resume:
        keep_class_width(cfg, read_checkpoint(cfg.load_from)["state_dict"])
    resume = resume or cfg.get("resume", False)
    if isinstance(resume, str) and not work_dir and Path(resume).name == LAST:
        work_dir = Path(resume).parent

    folder, notes = _choose_work_dir(cfg, work_dir, bool(resume)), []
    cfg.work_dir, cfg.launcher = str(folder), launcher
    if resume is True and not (folder / LAST).is_file():
        notes.append(f"{folder} has no {LAST} yet, so training starts from the beginning")
        resume = False
    if resume:
        resume = str(folder / LAST) if resume is True else resume
        if (folder / LAST).is_file() and Path(resume).resolve() != (folder / LAST).resolve():
            raise UserError(f"{folder} holds another run than {resume}: choose another --work-dir")
        keep_class_width(cfg, read_checkpoint(resume)["state_dict"])
    try:
        labelled = plan(cfg, chosen, notes.append)
    except UserError:
        if is_main_process() and not work_dir and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
        raise
    _set_hooks(cfg)
    barrier()

    cfg.resume = False  # config.py describes the run, not this start of it
    runner = R2mmRunner.from_cfg(cfg)
    if resume:
        runner._resume, runner._load_from = True, resume
    for note in notes:
        runner.logger.info(printable(note))
    if labelled is not None and labelled.held_out and is_main_process():
        (folder / "held_out.txt").write_text("\n".join(labelled.held_out) + "\n", encoding="utf-8", errors="replace")
    return runner


def train(*args: Any, **kwargs: Any) -> Path:
    """Train with the arguments of ``build_runner``, and give the run's folder."""
    runner = build_runner(*args, **kwargs)
    runner.train()
    runner.logger.info(f"done: the checkpoints, curves and config are in {runner.work_dir}")
    return Path(runner.work_dir)
