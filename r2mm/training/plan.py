"""Settle every ``'auto'`` in a config from the data and the machine, and say each choice."""

import math
import os
from typing import Any

import numpy as np
import timm
import torch
from mmengine import Config
from mmengine.dist import get_world_size

from r2mm.data.resizing import MULTIPLE
from r2mm.errors import UserError
from r2mm.machine import cores, has_fast_bfloat16
from r2mm.openmmlab.configs import AUTO, LOADERS, of_type, task_of
from r2mm.training.attach import Say, attach_data, datasets_of, raise_detection_limits
from r2mm.training.scale import plan_scale, use_tiles

STEP_BUDGET = {"cpu": 1300, "cuda": 6000}
TRAINING_BYTES_PER_PIXEL = {"n": 1100, "s": 2200, "m": 4400, "x": 12000}  # in mixed precision, with room to spare


def _plan_precision(cfg: Config, device: torch.device, say: Say) -> None:
    wrapper = cfg.optim_wrapper
    if wrapper.get("type") == "AmpOptimWrapper" and device.type != "cuda":
        wrapper.pop("loss_scale", None)
        wrapper.update(type="AutocastOptimWrapper", dtype="mixed")
    if wrapper.get("dtype") not in (None, AUTO, "mixed", "float32", "bfloat16", "float16"):
        raise UserError(f"optim_wrapper.dtype must be auto, float32, bfloat16 or float16, not {wrapper.dtype!r}")
    if wrapper.get("dtype") in (AUTO, "mixed"):
        if has_fast_bfloat16(device) or device.type == "cuda":
            wrapper.dtype = "bfloat16" if has_fast_bfloat16(device) else "float16"
        else:
            wrapper.dtype = "float32" if wrapper.dtype == AUTO else "bfloat16"
        say(f"precision: {wrapper.dtype} on {device}")


def _plan_batch(cfg: Config, images: int, device: torch.device, say: Say) -> None:
    loader, processes = cfg.train_dataloader, get_world_size()
    if loader.get("batch_size") == AUTO:
        fits = 8
        if device.type == "cuda":
            per_image = TRAINING_BYTES_PER_PIXEL[cfg.model.get("backbone", {}).get("size", "m")] * cfg.input_size**2
            per_image *= 2 if cfg.optim_wrapper.get("dtype", "float32") == "float32" else 1
            fits = 2 ** int(math.log2(max(0.8 * torch.cuda.get_device_properties(device).total_memory / per_image, 2)))
        wanted = cfg.get("global_batch") or (8 if images < 1000 else 16 if images < 5000 else 32)
        loader.batch_size = max(min(fits, wanted // processes, images // processes), 1)
        say(f"batch: {loader.batch_size} images a process")
    if cfg.get("global_batch"):
        cfg.optim_wrapper.accumulative_counts = max(round(cfg.global_batch / loader.batch_size / processes), 1)
        say(f"batch: {cfg.optim_wrapper.accumulative_counts} steps are summed, for global_batch={cfg.global_batch}")


def _plan_schedule(cfg: Config, images: int, device: torch.device, say: Say) -> None:
    loop, loader = cfg.train_cfg, cfg.train_dataloader
    share = math.ceil(images / get_world_size())
    if task_of(cfg) == "classify" and share % loader.batch_size == 1 < share:
        loader.drop_last, share = True, share - 1  # a norm cannot learn from one value
    steps = math.ceil(share / loader.batch_size)
    if loop.get("max_epochs") == AUTO:
        budget = STEP_BUDGET["cuda" if device.type == "cuda" else "cpu"]
        loop.max_epochs = int(np.clip(round(budget / steps), 50 if device.type == "cuda" else 10, 200))
        say(f"schedule: {loop.max_epochs} epochs of {steps} steps; train_cfg.max_epochs changes it")
    if loop.get("val_interval") == AUTO:
        loop.val_interval = math.ceil(loop.max_epochs / 10)
        say(f"validation: every {loop.val_interval} epochs")
    for scheduler in cfg.get("param_scheduler") or ():
        total, end = steps * loop.get("max_epochs", 0), scheduler.get("end")
        warms_up = scheduler.get("start_factor", 1) < 1 and not scheduler.get("by_epoch", True)
        if end == AUTO or (warms_up and end and end > max(total / 3, 2) and total):
            scheduler["end"] = int(np.clip(total // 20, 2, 1000))
            say(f"warm-up: {scheduler['end']} of the run's {total} steps")
    for mosaic in of_type(loader, "FastMosaic"):
        if mosaic.get("close_last") == AUTO:
            mosaic["close_last"] = loop.max_epochs // 5
            say(f"mosaic: off for the last {mosaic['close_last']} epochs")


def plan_loaders(cfg: Config, device: torch.device) -> None:
    """Apply ``input_size``, and choose the loaders' workers."""
    size = cfg.get("input_size")
    known = timm.models.get_pretrained_cfg(cfg.model.name) if task_of(cfg) == "classify" else None
    if known and known.fixed_input_size:
        cfg.model.setdefault("options", {}).setdefault("img_size", size)
    share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    for loader in filter(None, map(cfg.get, LOADERS)):
        for step in of_type(loader, "FastMosaic", "Letterbox", "ClassificationFolder") if size else ():
            step["size"] = math.ceil(size / MULTIPLE) * MULTIPLE if step["type"] == "FastMosaic" else size
        for step in of_type(loader, "Letterbox"):
            step["exact"] = bool(of_type(cfg.model, "SBDetExactHead"))
        for dataset in of_type(loader, "ClassificationFolder"):
            dataset["channels"] = cfg.model.get("options", {}).get("in_chans", 3)
        if loader.get("num_workers") == AUTO:
            # On a small CPU, a worker would only take a core from the network.
            loader.num_workers = min(share - 1, 12) if device.type == "cuda" else share // 8
            loader.pin_memory = device.type == "cuda"
            loader.persistent_workers = True
        loader.num_workers = min(loader.get("num_workers", 0), max(share, 2))
        if not loader.num_workers:
            loader.persistent_workers = False


def plan(cfg: Config, device: torch.device, say: Say) -> Any:
    """Resolve ``cfg`` in place for training. Gives the user's data, if it is a folder that we read."""
    for dataset in datasets_of(cfg).values():
        dataset.pop("tiles", None)  # an earlier run's
    data = trained_on = attach_data(cfg, say)
    _plan_precision(cfg, device, say)
    if data is not None:
        if task_of(cfg) == "detect":
            if AUTO in (cfg.get("input_size"), cfg.get("tiling")):
                plan_scale(cfg, data.split(datasets_of(cfg)["train"]["split"]), device.type == "cuda", say)
            if cfg.get("tiling") and not cfg.get("input_size"):
                raise UserError("tiling needs a config with an input_size, such as sbdet_n")
            trained_on = use_tiles(cfg, data, say) if cfg.get("tiling") else data
            raise_detection_limits(cfg, trained_on, say)
        train = datasets_of(cfg)["train"]
        images = len(trained_on.split("train" if cfg.get("tiling") else train["split"]))
        images = min(images, train.get("indices") or images)
        _plan_batch(cfg, images, device, say)
        _plan_schedule(cfg, images, device, say)
        if cfg.train_dataloader.sampler.type == "DefaultSampler":
            cfg.train_dataloader.sampler.type = "SeededSampler"
    plan_loaders(cfg, device)
    return data
