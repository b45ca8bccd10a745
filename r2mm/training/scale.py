"""Choose the scale that objects are seen at: the input size, and tiles where shrinking would lose them."""

import hashlib
import math
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.dist import barrier

from r2mm.data.resizing import MULTIPLE
from r2mm.data.tiles import write_tiles
from r2mm.errors import UserError
from r2mm.openmmlab.configs import AUTO, of_type
from r2mm.openmmlab.datasets import training_data
from r2mm.training.attach import Say, datasets_of, has_masks

SMALL_OBJECT = 12  # pixels that a quarter of the objects may fall below; the finest cells are 8


def plan_scale(cfg: Config, train: list, on_gpu: bool, say: Say) -> None:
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


def use_tiles(cfg: Config, data: Any, say: Say) -> Any:
    """Train and validate on tiles, which are cut once into the run's folder."""
    datasets, folder = datasets_of(cfg), Path(cfg.work_dir).absolute() / "tiles"
    splits: dict[str, str] = {name: datasets[name]["split"] for name in ("train", "val") if name in datasets}
    scale, overlap = cfg.tiling.get("scale", 1.0), cfg.tiling.get("overlap", cfg.input_size // 5)
    if not (scale > 0 and 0 <= overlap < cfg.input_size):
        raise UserError(f"tiling needs a scale over 0 and an overlap under input_size, not {dict(cfg.tiling)}")
    cfg.tiling = dict(scale=scale, overlap=overlap)
    geometry = (cfg.input_size, scale, overlap, datasets["train"].get("intensity"))
    source = hashlib.sha256(repr((geometry, data.classes)).encode())
    for sample in (sample for split in splits.values() for sample in data.split(split)):
        source.update(os.fsencode(sample.path) + sample.boxes.tobytes() + sample.labels.tobytes())
    marker = folder / ".r2mm"
    if os.environ.get("LOCAL_RANK", "0") == "0" and not (marker.exists() and marker.read_text() == source.hexdigest()):
        if folder.exists() and not marker.exists():
            raise UserError(f"the run would replace your {folder}: choose another --work-dir")
        say(f"tiling: the images are cut into {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        marker.touch()
        write_tiles(data, splits, folder, *geometry)
        marker.write_text(source.hexdigest())
    barrier()
    for name in splits:
        datasets[name]["tiles"] = (str(folder), name)
    for step in of_type(datasets.get("test"), "Letterbox"):
        step["scale"] = scale  # mmdet's APIs cannot tile, but can keep the scale
    return training_data(str(folder), "detect")
