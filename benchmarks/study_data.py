"""The data sets that studies make from public ones."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from r2mm.data.classification import read_classified
from r2mm.data.formats.coco import write_coco
from r2mm.data.images import read_image, write_image
from r2mm.data.read import read_dataset
from r2mm.data.samples import Sample

DIGITS = (0, 1, 2, 3, 4, 5, 7, 8)  # a turned 6 is a 9
HIT_UAV_CLASSES = ["Person", "Bicycle", "Vehicle"]


def digit_scenes(mnist: Path, out: Path, size: int = 128) -> None:
    """Scenes of upright digits. The test scenes use MNIST's test digits."""
    data, rng = read_classified(mnist).for_training(), np.random.default_rng(0)
    for split, count in (("train", 1000), ("val", 50), ("test", 300)):
        digits, samples = data.split(split), []
        usable = np.flatnonzero(np.isin(digits.labels, DIGITS))
        for index in range(count):
            canvas, taken = np.zeros((size, size), np.uint8), np.zeros((size, size), bool)
            boxes, labels = [], []
            for choice in rng.choice(usable, 8):
                side = int(rng.integers(28, 48))
                digit = cv2.resize(digits.images[choice], (side, side))
                x, y = rng.integers(0, size - side, 2)
                left, top, width, height = cv2.boundingRect((digit > 64).astype(np.uint8))
                area = np.s_[y + top : y + top + height, x + left : x + left + width]
                if not taken[area].any():
                    taken[area], patch = True, canvas[y : y + side, x : x + side]
                    np.maximum(patch, digit, out=patch)
                    boxes.append([x + left, y + top, x + left + width, y + top + height])
                    labels.append(DIGITS.index(digits.labels[choice]))
            write_image(path := out / split / f"{split}{index}.png", np.dstack([canvas] * 3))
            samples.append(Sample.of(path, size, size, boxes, labels))
        write_coco(out / split / "annotations.json", [str(digit) for digit in DIGITS], samples)


def _busiest_window(sample: Sample, size: int) -> np.ndarray:
    """The corner of the window, on a grid of 32 px, that holds the most whole boxes."""
    corners = np.mgrid[: sample.width - size + 1 : 32, : sample.height - size + 1 : 32].reshape(2, -1).T
    inside = (sample.boxes[:, :2] >= corners[:, None]) & (sample.boxes[:, 2:] <= corners[:, None] + size)
    counts = inside.all(2).sum(1)
    best = corners[counts == counts.max()]
    return best[len(best) // 2]


def _hit_uav(root: Path) -> dict[str, list[Sample]]:
    """`OtherVehicle` is too rare to score, so it joins `Car`. `DontCare` is dropped."""
    data = read_dataset(root).with_classes(["Person", "Bicycle", "Car", "OtherVehicle", "DontCare"])
    splits = {name: sorted(data.split(name), key=lambda sample: sample.path) for name in ("train", "val", "test")}
    return {name: [replace(s, labels=s.labels.clip(max=2))[s.labels < 4] for s in one] for name, one in splits.items()}


def _copy(splits: dict[str, list[Sample]], classes: list[str], out: Path) -> None:
    for name, samples in splits.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        copies = [replace(s, path=str(shutil.copy(s.path, out.absolute() / name))) for s in samples]
        write_coco(out / name / "annotations.json", classes, copies)


def hit_uav_frames(root: Path, out: Path) -> None:
    _copy(_hit_uav(root), HIT_UAV_CLASSES, out)


def dsb_splits(root: Path, out: Path) -> None:
    """It has none. Its images have random names, so their order by name divides it: 70%, 10% and 20%."""
    samples = sorted(read_dataset(root).split("train"), key=lambda sample: sample.path)
    val, test = round(0.7 * len(samples)), round(0.8 * len(samples))
    plain = [replace(sample, masks=None) for sample in samples]
    _copy({"train": plain[:val], "val": plain[val:test], "test": plain[test:]}, ["nucleus"], out)


def hit_uav_part(root: Path, out: Path, size: int = 192) -> None:
    """One window of each frame, at full resolution: of every third for training, and of all for scoring."""
    for split, frames in _hit_uav(root).items():
        samples = []
        for sample in frames[:: 3 if split == "train" else 1]:
            left, top = _busiest_window(sample, size)
            boxes = (sample.boxes - [left, top] * 2).clip(0, size)
            share = (boxes[:, 2:] - boxes[:, :2]).prod(1) / sample.shapes.areas
            kept, path = share > 0, out / split / f"{Path(sample.path).stem}.png"
            write_image(path, read_image(sample.path)[top : top + size, left : left + size])
            window = Sample.of(path, size, size, boxes[kept], sample.labels[kept])
            samples.append(replace(window, difficult=share[kept] < 0.3))
        write_coco(out / split / "annotations.json", HIT_UAV_CLASSES, samples)
