"""How a run spends its time: precision, batch, epochs, validation and the loaders' workers."""

import math
from collections.abc import Sequence

import numpy as np
from mmengine import Config

from r2mm.data.samples import Sample
from r2mm.errors import UserError
from r2mm.openmmlab.configs import AUTO, LOADERS, datasets_of, of_type, task_of
from r2mm.training.planning.facts import Machine, Say

CPU_STEPS, GPU_STEPS = 1300, 6000
CROP_STEPS, CROP_IMAGES, CROP_SIZE = 1800, 200, 160  # on a CPU, for that many images in crops of that size
EPOCH_STEPS = (25, 100)  # of crops, unless the images are more
TRIAL_EPOCHS = 15  # a run of so few is a trial, whose epochs only cover the images
VALIDATION_SHARE = 0.25  # of the pixels that are trained on; each costs a third as much
# In mixed precision, with room to spare.
TRAINING_BYTES_PER_PIXEL = {"t": 1100, "n": 1100, "s": 2200, "m": 4400, "x": 12000}


def plan_precision(cfg: Config, machine: Machine, say: Say) -> None:
    wrapper = cfg.optim_wrapper
    if wrapper.get("type") == "AmpOptimWrapper" and not machine.is_gpu:
        wrapper.pop("loss_scale", None)
        wrapper.update(type="AutocastOptimWrapper", dtype="mixed")
    if wrapper.get("dtype") not in (None, AUTO, "mixed", "float32", "bfloat16", "float16"):
        raise UserError(f"optim_wrapper.dtype must be auto, float32, bfloat16 or float16, not {wrapper.dtype!r}")
    if wrapper.get("dtype") in (AUTO, "mixed"):
        if machine.is_gpu:
            wrapper.dtype = "bfloat16" if machine.fast_bfloat16 else "float16"
        else:  # even with bfloat16 instructions, our float32 kernels train faster
            wrapper.dtype = "float32" if wrapper.dtype == AUTO else "bfloat16"
        say(f"precision: {wrapper.dtype} on {machine.device}")


def plan_batch(cfg: Config, images: int, machine: Machine, say: Say) -> None:
    loader, processes = cfg.train_dataloader, machine.processes
    if loader.get("batch_size") == AUTO:
        fits = 8
        if machine.is_gpu:
            per_image = TRAINING_BYTES_PER_PIXEL[cfg.model.get("backbone", {}).get("size", "m")] * cfg.input_size**2
            per_image *= 2 if cfg.optim_wrapper.get("dtype", "float32") == "float32" else 1
            fits = 2 ** int(math.log2(max(0.8 * machine.gpu_bytes / per_image, 2)))
        wanted = cfg.get("global_batch") or (8 if images < 1000 else 16 if images < 5000 else 32)
        available = math.inf if cfg.get("tiling") else images // processes
        loader.batch_size = int(max(min(fits, wanted // processes, available), 1))
        say(f"batch: {loader.batch_size} images a process")
    if cfg.get("global_batch"):
        cfg.optim_wrapper.accumulative_counts = max(round(cfg.global_batch / loader.batch_size / processes), 1)
        say(f"batch: {cfg.optim_wrapper.accumulative_counts} steps are summed, for global_batch={cfg.global_batch}")


def _seen_pixels(cfg: Config, samples: Sequence[Sample]) -> float:
    if not cfg.get("tiling"):
        return len(samples) * cfg.input_size**2
    return sum(sample.width * sample.height for sample in samples) * cfg.tiling["scale"] ** 2


def plan_crops(cfg: Config, train: Sequence[Sample], machine: Machine, earlier_steps: int | None) -> int:
    """Settle and give an epoch's crops: about enough to cover the images, in whole batches."""
    batch = cfg.train_dataloader.batch_size * machine.processes
    epochs = cfg.train_cfg.get("max_epochs", 0)
    least = EPOCH_STEPS[0] if epochs == AUTO or epochs > TRIAL_EPOCHS else 1
    covering = np.clip(_seen_pixels(cfg, train) / cfg.input_size**2 / batch, least, EPOCH_STEPS[1])
    dataset, steps = datasets_of(cfg)["train"], earlier_steps or math.ceil(max(covering, len(train) / batch))
    crops = (dataset.get("tiling") or {}).get("crops") or batch * steps
    dataset["tiling"] = dict(scale=cfg.tiling["scale"], crops=crops)
    return crops


def _wanted_steps(cfg: Config, train: Sequence[Sample], machine: Machine) -> float:
    if not cfg.get("tiling") or machine.is_gpu:
        return GPU_STEPS if machine.is_gpu else CPU_STEPS
    images = max(len(train), min(sum(map(len, train)) / 15, _seen_pixels(cfg, train) / cfg.input_size**2 / 4))
    for_the_data = np.clip((images / CROP_IMAGES) ** 0.61, 0.5, 2.3)
    for_the_angle = 1.75 if train[0].shapes.TURNS_FREELY else 1
    return CROP_STEPS * for_the_data * for_the_angle * min(CROP_SIZE / cfg.input_size, 1)


def plan_epochs(cfg: Config, per_epoch: int, train: Sequence, val: Sequence, machine: Machine, say: Say) -> None:
    loop, loader = cfg.train_cfg, cfg.train_dataloader
    share = math.ceil(per_epoch / machine.processes)
    if task_of(cfg) == "classify" and share % loader.batch_size == 1 < share:
        loader.drop_last, share = True, share - 1  # a norm cannot learn from one value
    steps = math.ceil(share / loader.batch_size)
    if loop.get("max_epochs") == AUTO:
        least = 50 if machine.is_gpu else 10
        loop.max_epochs = int(np.clip(round(_wanted_steps(cfg, train, machine) / steps), least, 200))
        say(f"schedule: {loop.max_epochs} epochs of {steps} steps; train_cfg.max_epochs changes it")
    if loop.get("val_interval") == AUTO:
        times = 10.0
        if cfg.get("tiling") and len(val):
            trained = loop.max_epochs * per_epoch * cfg.input_size**2
            times = np.clip(VALIDATION_SHARE * trained / _seen_pixels(cfg, val), 2, times)
        loop.val_interval = math.ceil(loop.max_epochs / int(times))
        say(f"validation: every {loop.val_interval} epochs")
    total, schedulers = loop.get("max_iters") or steps * loop.get("max_epochs", 0), cfg.get("param_scheduler") or ()
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        end = scheduler.get("end")
        warms_up = scheduler.get("start_factor", 1) < 1 and not scheduler.get("by_epoch", True)
        if end == AUTO or (warms_up and end and end > max(total / 3, 2) and total):
            scheduler["end"] = int(np.clip(total // 20, 2, 1000))
            say(f"warm-up: {scheduler['end']} of the run's {total} steps")
    for mosaic in of_type(loader, "FastMosaic"):
        if mosaic.get("close_last") == AUTO:
            mosaic["close_last"] = total // steps // 5
            if mosaic.get("mosaic", 1):
                say(f"mosaic: off for the last {mosaic['close_last']} epochs")


def plan_workers(cfg: Config, machine: Machine) -> None:
    for loader in filter(None, map(cfg.get, LOADERS)):
        if loader.get("num_workers") == AUTO:
            # On a small CPU, a worker would only take a core from the network.
            loader.num_workers = max(min(machine.cores - 1, 12), 0) if machine.is_gpu else machine.cores // 8
            loader.pin_memory, loader.persistent_workers = machine.is_gpu, True
        loader.num_workers = min(loader.get("num_workers", 0), max(machine.cores, 2))
        if not loader.num_workers:
            loader.persistent_workers = False
