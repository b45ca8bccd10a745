"""Mosaic, scale and shift in one step: each image is resized once, straight into its part of the output."""

from typing import Any

import cv2
import numpy as np
from mmdet.registry import TRANSFORMS

from r2mm.data.resizing import GREY
from r2mm.openmmlab.transforms import require_size

Scene = tuple[np.ndarray, np.ndarray, np.ndarray]  # image, boxes, labels
_CORNERS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])  # of each image, the one at the mosaic's centre


def _survivors(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Boxes that, once cut, have sides over 2 px, over 10% of their area, and an aspect under 100."""
    whole, sides = before[:, 2:] - before[:, :2], after[:, 2:] - after[:, :2]
    return (sides.min(1) > 2) & (sides.prod(1) > 0.1 * whole.prod(1)) & (sides.max(1) < 100 * sides.min(1))


@TRANSFORMS.register_module()
class FastMosaic:
    """Starts a pipeline of ``DetectionFolder``, and reads its own images.

    Args:
        size: The output's side; the config's ``input_size`` fills it in.
        scale: Images have a long side of ``size`` times 1 ± ``scale``.
        translate: The largest shift, as a share of ``size``.
        mosaic: How often four images are used, and not one.
        mixup: How often two mosaics are blended.
        close_last: Epochs at the end with neither.
    """

    def __init__(
        self,
        size: int | None = None,
        scale: float = 0.5,
        translate: float = 0.1,
        mosaic: float = 1.0,
        mixup: float = 0.0,
        close_last: int = 10,
    ) -> None:
        self.source_size = require_size(size)
        self.scale, self.translate = scale, translate
        self.mosaic, self.mixup, self.close_last = mosaic, mixup, close_last

    def _paste(self, canvas: np.ndarray, source: Any, index: int, anchor: np.ndarray, corner: Any, zoom: float) -> Any:
        """Put ``corner`` of an image (in shares of its sides) at ``anchor``; return its boxes and labels."""
        sample, size = source.data_list[index], self.source_size
        original = np.array([sample.width, sample.height])
        extent = original * (zoom * size / original.max())
        origin = anchor - corner * extent
        start, end = np.round([origin, origin + extent]).clip(0, size).astype(int)
        if (start >= end).any():
            return sample.boxes[:0], sample.labels[:0]
        image = source.shrunk(index, size)
        stored = np.array(image.shape[1::-1])
        first = np.floor((start - origin) / extent * stored).clip(0, stored - 1).astype(int)
        last = np.ceil((end - origin) / extent * stored).clip(first + 1, stored).astype(int)
        part = canvas[start[1] : end[1], start[0] : end[0]]
        cv2.resize(image[first[1] : last[1], first[0] : last[0]], part.shape[1::-1], dst=part)

        wanted = ~(sample.crowd | sample.difficult)
        corners = sample.boxes[wanted].reshape(-1, 2, 2) * (stored / original)
        corners = (corners - first) * ((end - start) / (last - first)) + start
        visible = corners.clip(start, end).reshape(-1, 4)
        kept = _survivors(corners.reshape(-1, 4), visible)
        return visible[kept], sample.labels[wanted][kept]

    def _scene(self, source: Any, index: int, four: bool) -> Scene:
        size, zoom = self.source_size, np.random.uniform(1 - self.scale, 1 + self.scale)
        canvas = np.full((size, size, 3), GREY, np.uint8)
        anchor = size * np.random.uniform(0.5 - self.translate, 0.5 + self.translate, 2)
        indices, corners = [index], np.array([[0.5, 0.5]])
        if four:
            anchor += zoom * size * np.random.uniform(-0.5, 0.5, 2)
            indices, corners = [index, *np.random.randint(len(source), size=3)], _CORNERS
        parts = [self._paste(canvas, source, i, anchor, at, zoom) for i, at in zip(indices, corners, strict=True)]
        boxes, labels = map(np.concatenate, zip(*parts, strict=True))
        return canvas, boxes, labels

    def __call__(self, results: dict) -> dict:
        source = results.pop("source")
        four = results["epochs_left"] > self.close_last and np.random.rand() < self.mosaic
        image, boxes, labels = self._scene(source, results["sample_idx"], four)
        if four and np.random.rand() < self.mixup:
            other = self._scene(source, np.random.randint(len(source)), four)
            share = np.random.beta(32, 32)
            image = cv2.addWeighted(image, share, other[0], 1 - share, 0)
            boxes, labels = np.concatenate([boxes, other[1]]), np.concatenate([labels, other[2]])
        targets = dict(gt_bboxes=boxes.astype(np.float32), gt_bboxes_labels=labels)
        return {**results, **targets, "img": image, "img_shape": image.shape[:2]}
