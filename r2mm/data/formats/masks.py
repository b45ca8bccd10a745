"""Outlines of objects that are given as pixels."""

from typing import Any

import cv2
import numpy as np

from r2mm.data.formats.annotations import Box

# The middles of a pixel's sides. Its corners would widen an object that lies at a slant.
_PIXEL = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]], np.float32)


def mask_outline(mask: np.ndarray, left: float = 0, top: float = 0) -> list[float]:
    """The convex hull of the pixels that are set, as x, y, x, y..."""
    if (pixels := cv2.findNonZero(np.ascontiguousarray(mask, np.uint8))) is None:
        return []
    hull = cv2.convexHull((cv2.convexHull(pixels).reshape(-1, 1, 2).astype(np.float32) + _PIXEL).reshape(-1, 2))
    return (hull.reshape(-1, 2) + np.array([left, top], float)).ravel().tolist()


def mask_box(name: str, mask: np.ndarray, left: float, top: float) -> Box | None:
    return Box.around(name, outline) if (outline := mask_outline(mask, left, top)) else None


def run_length_outline(segmentation: Any) -> list[float]:
    """Of a COCO `segmentation`, if it is a run-length encoding."""
    if not isinstance(segmentation, dict):
        return []
    from pycocotools import mask

    if isinstance(segmentation["counts"], list):
        segmentation = mask.frPyObjects(segmentation, *segmentation["size"])
    return mask_outline(mask.decode(segmentation))
