"""Overlapping windows over images too large to shrink, and a training set cut along them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from r2mm.data.formats.coco import write_coco
from r2mm.data.images import Intensity, read_image, write_image
from r2mm.data.resizing import GREY, resize
from r2mm.data.samples import LabelledImages, Sample


def _spans(length: int, window: int, overlap: float) -> list[tuple[int, int]]:
    """Spans that look the same from either end, so that a turned image has the turned tiles."""
    spare = length - window
    if spare <= 0:
        return [(0, length)]
    count = math.ceil(spare / (window - overlap)) + 1
    count += count % 2 and spare % 2  # a middle span could not be centred
    starts = [spare * i // (count - 1) for i in range((count + 1) // 2)]
    return [(start, start + window) for start in sorted({*starts, *(spare - start for start in starts)})]


def windows(width: int, height: int, size: int, scale: float, overlap: int) -> np.ndarray:
    """xyxy windows in the image's pixels, each of which is ``size`` long once scaled by ``scale``."""
    columns, rows = (_spans(side, int(size / scale), overlap / scale) for side in (width, height))
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])


def _cut(
    sample: Sample, stem: Path, size: int, scale: float, overlap: int, intensity: Intensity | None
) -> Iterator[Sample]:
    image = read_image(sample.path, intensity)
    whole = (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1)
    for left, top, right, bottom in windows(sample.width, sample.height, size, scale, overlap):
        boxes = (sample.boxes - [left, top] * 2).clip(0, [right - left, bottom - top] * 2)
        share = (boxes[:, 2:] - boxes[:, :2]).prod(1) / whole
        seen = share > 0
        width, height = (max(round(side * scale), 1) for side in (right - left, bottom - top))
        tile = np.full((size, size, 3), GREY, np.uint8)  # padded, so that a small image keeps the scale
        tile[:height, :width] = resize(image[top:bottom, left:right], width, height)
        path = stem.with_name(f"{stem.name}_{left}_{top}.png")
        write_image(path, tile)
        cut = Sample.of(path, size, size, boxes[seen] * scale, sample.labels[seen])
        yield replace(cut, crowd=sample.crowd[seen], difficult=(sample.difficult | (share < 0.2))[seen])


def write_tiles(
    data: LabelledImages,
    splits: dict[str, str],
    folder: Path,
    size: int,
    scale: float,
    overlap: int,
    intensity: Intensity | None,
) -> None:
    """Write ``splits`` (new name: name in ``data``) as a COCO folder of ``size`` px tiles."""
    for name, source in splits.items():
        tiles = [
            tile
            for index, sample in enumerate(data.split(source))
            for tile in _cut(sample, folder / name / str(index), size, scale, overlap, intensity)
        ]
        write_coco(folder / name / "annotations.json", data.classes, tiles)
