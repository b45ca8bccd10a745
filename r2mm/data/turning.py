"""Turn images and their boxes counter-clockwise."""

from dataclasses import replace

import cv2
import numpy as np

from r2mm.data.resizing import GREY
from r2mm.data.samples import Sample
from r2mm.structures.boxes import UprightBoxes


def turn_boxes(boxes: np.ndarray, quarters: int, width: int, height: int) -> np.ndarray:
    """The boxes of a ``width`` × ``height`` image after ``np.rot90(image, quarters)``."""
    for _ in range(quarters % 4):
        x1, y1, x2, y2 = boxes.T
        boxes, width, height = np.stack([y1, width - x2, y2, width - x1], 1), height, width
    return boxes


def turn_image(image: np.ndarray, degrees: int) -> np.ndarray:
    """Between the quarter turns the size is kept, so objects keep their scale and the corners are cut."""
    if degrees % 90 == 0:
        return np.ascontiguousarray(np.rot90(image, degrees // 90))
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(image, matrix, (width, height), borderValue=[GREY] * 3)


def turn_sample(sample: Sample, degrees: int) -> Sample:
    """The labels for ``turn_image``. Between the quarter turns, an object is taken to be its box's ellipse."""
    size = (sample.width, sample.height)
    if degrees % 90 == 0:
        width, height = size[::-1] if degrees % 180 else size
        return replace(
            sample, width=width, height=height, shapes=UprightBoxes(turn_boxes(sample.boxes, degrees // 90, *size))
        )
    matrix = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), degrees, 1)
    centers = (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    halves = np.sqrt(((sample.boxes[:, 2:] - sample.boxes[:, :2]) / 2) ** 2 @ matrix[:, :2].T ** 2)
    boxes = np.hstack([centers - halves, centers + halves]).clip(0, size * 2).astype(np.float32)
    mostly_cut = (boxes[:, 2:] - boxes[:, :2]).prod(1) < 2 * halves.prod(1)
    return replace(sample, shapes=UprightBoxes(boxes), difficult=sample.difficult | mostly_cut)
