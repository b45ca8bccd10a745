"""Settle every ``'auto'`` in a config from the data and the machine, and say each choice."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.dist import barrier, get_world_size

from r2mm.data.datasets import training_data
from r2mm.data.resizing import MULTIPLE
from r2mm.data.tiles import write_tiles
from r2mm.engine.attach import Say, attach_data, datasets_of, has_masks, raise_detection_limits
from r2mm.engine.configs import LOADERS, of_type, task_of
from r2mm.errors import UserError
from r2mm.machine import cores, has_fast_bfloat16

AUTO = "auto"
SMALL_OBJECT = 12  # pixels that a quarter of the objects may fall below; the finest cells are 8
STEP_BUDGET = {"cpu": 1300, "cuda": 6000}
TRAINING_BYTES_PER_PIXEL = {"n": 1100, "s": 2200, "m": 4400, "x": 12000}  # in mixed precision, with room to spare


def _plan_scale(cfg: Config, train: list, on_gpu: bool, say: Say) -> None:
    """Choose ``input_size`` and ``tiling`` so that objects stay large enough to find."""
    long_sides = np.array([max(sample.width, sample.height) for sample in train])
    sides = np.concatenate([sample.boxes[:, 2:] - sample.boxes[:, :2] for sample in train])
    objects = np.sqrt(sides.prod(1))
    shares = objects / long_sides.repeat([len(sample.boxes) for sample in train])
    needed = min(SMALL_OBJECT / np.percentile(shares, 25), np.median(long_sides))
    usual = 640 if on_gpu else 320
    if cfg.input_size == AUTO:
        size = max(min(usual, np.median(long_sides)), needed if needed <= 2 * usual else 0, 64)
        cfg.input_size = math.ceil(size / MULTIPLE) * MULTIPLE
        say(f"input_size: {cfg.input_size} px, for images of about {np.median(long_sides):.0f} px on this device")
    if cfg.get("tiling") == AUTO:
        cfg.tiling = None
        if needed > 1.5 * cfg.input_size and not has_masks(cfg):
            scale = min(2 * SMALL_OBJECT / float(np.percentile(objects, 25)), 1.0)
            overlap = np.clip(1.25 * np.percentile(sides.max(1), 95) * scale, 32, cfg.input_size // 2)
            cfg.tiling = dict(scale=round(scale, 4), overlap=int(overlap))
            shrunk = np.percentile(shares, 25) * cfg.input_size
            say(f"tiling: {cfg.tiling}, as shrinking would leave a quarter of the objects under {shrunk:.1f} px")


def _use_tiles(cfg: Config, data: Any, say: Say) -> Any:
    """Train and validate on tiles, which are cut once into the run's folder."""
    datasets, folder = datasets_of(cfg), Path(cfg.work_dir).absolute() / "tiles"
    splits = {name: datasets[name]["split"] for name in ("train", "val") if name in datasets}
    if os.environ.get("LOCAL_RANK", "0") == "0" and not (folder / "complete").exists():
        say(f"tiling: cutting the images into {folder}")
        geometry = (cfg.input_size, cfg.tiling["scale"], cfg.tiling["overlap"])
        write_tiles(data, splits, folder, *geometry, datasets["train"].get("intensity"))
        (folder / "complete").touch()
    barrier()
    for name in splits:
        datasets[name].update(data_root=str(folder), split=name)
    for step in of_type(datasets.get("test"), "Letterbox"):
        step["scale"] = cfg.tiling["scale"]  # mmdet's APIs cannot tile, but can keep the scale
    return training_data(str(folder), "detect")


def _plan_precision(cfg: Config, device: torch.device, say: Say) -> None:
    wrapper = cfg.optim_wrapper
    if wrapper.get("type") == "AmpOptimWrapper" and device.type != "cuda":
        wrapper.pop("loss_scale", None)
        wrapper.update(type="AutocastOptimWrapper", dtype="mixed")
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
        say(
            f"accumulation: {cfg.optim_wrapper.accumulative_counts} steps an update, for global_batch={cfg.global_batch}"
        )


def _plan_schedule(cfg: Config, images: int, device: torch.device, say: Say) -> None:
    loop, loader = cfg.train_cfg, cfg.train_dataloader
    steps = math.ceil(
        min(images, datasets_of(cfg)["train"].get("indices") or images) / loader.batch_size / get_world_size()
    )
    if loop.get("max_epochs") == AUTO:
        budget = STEP_BUDGET["cuda" if device.type == "cuda" else "cpu"]
        loop.max_epochs = int(np.clip(round(budget / steps), 50 if device.type == "cuda" else 10, 200))
        say(f"schedule: {loop.max_epochs} epochs of {steps} steps; train_cfg.max_epochs changes it")
    if loop.get("val_interval") == AUTO:
        loop.val_interval = math.ceil(loop.max_epochs / 10)
    for scheduler in cfg.get("param_scheduler") or ():
        if scheduler.get("end") == AUTO:  # a warm-up
            scheduler["end"] = int(np.clip(steps * loop.max_epochs // 20, 2, 1000))
    for mosaic in of_type(loader, "FastMosaic"):
        if mosaic.get("close_last") == AUTO:
            mosaic["close_last"] = loop.max_epochs // 5


def plan_loaders(cfg: Config, device: torch.device) -> None:
    """Apply ``input_size``, and choose the loaders' workers."""
    size = cfg.get("input_size")
    if size is not None and (not isinstance(size, int) or size < 1):
        raise UserError(f"input_size must be a number of pixels, not {size!r}")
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
    data = trained_on = attach_data(cfg, say)
    _plan_precision(cfg, device, say)
    if data is not None:
        if task_of(cfg) == "detect":
            if AUTO in (cfg.get("input_size"), cfg.get("tiling")):
                _plan_scale(cfg, data.split(datasets_of(cfg)["train"]["split"]), device.type == "cuda", say)
            trained_on = _use_tiles(cfg, data, say) if cfg.get("tiling") else data
            raise_detection_limits(cfg, trained_on, say)
        images = len(trained_on.split(datasets_of(cfg)["train"]["split"]))
        _plan_batch(cfg, images, device, say)
        _plan_schedule(cfg, images, device, say)
        if cfg.train_dataloader.sampler.type == "DefaultSampler":
            cfg.train_dataloader.sampler.type = "SeededSampler"
    plan_loaders(cfg, device)
    return data
