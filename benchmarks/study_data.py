"""The data sets that studies make from public ones."""

import shutil
from pathlib import Path

import cv2
import numpy as np

from r2mm.data.classification import read_classified
from r2mm.data.images import write_image
from r2mm.data.layouts.coco import write_coco
from r2mm.data.read import read_dataset
from r2mm.data.samples import Sample

DIGITS = (0, 1, 2, 3, 4, 5, 7, 8)  # a turned 6 is a 9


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


def hit_uav_part(root: Path, out: Path) -> None:
    """Every fifth training and validation frame, and every third test frame, without `DontCare`."""
    data = read_dataset(root)
    classes = [name for name in data.classes if name != "DontCare"]
    data = data.with_classes([*classes, "DontCare"])
    for split, step in (("train", 5), ("val", 5), ("test", 3)):
        (out / split).mkdir(parents=True)
        samples = []
        for sample in sorted(data.split(split), key=lambda sample: sample.path)[::step]:
            kept, path = sample.labels < len(classes), shutil.copy(sample.path, out / split)
            samples.append(Sample.of(path, sample.width, sample.height, sample.boxes[kept], sample.labels[kept]))
        write_coco(out / split / "annotations.json", classes, samples)
