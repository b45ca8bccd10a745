"""Boxes whose sides follow the image's."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from r2mm.structures.affine import map_points
from r2mm.structures.boxes.base import Boxes


class UprightBoxes(Boxes):
    """``values`` are left, top, right and bottom."""

    KIND, COLUMNS, TURNS_FREELY = "upright", 4, False
    __slots__ = ()

    @classmethod
    def around(cls, outlines: Sequence[ArrayLike] | np.ndarray) -> "UprightBoxes":
        if isinstance(outlines, np.ndarray):
            return cls(np.hstack([outlines.min(1), outlines.max(1)]))
        return cls([(*points.min(0), *points.max(0)) for points in map(np.asarray, outlines)])

    @property
    def corners(self) -> np.ndarray:
        return self.values[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]

    @property
    def bounds(self) -> np.ndarray:
        return self.values

    @property
    def sides(self) -> np.ndarray:
        return self.values[:, 2:] - self.values[:, :2]

    def moved(self, matrix: np.ndarray) -> "UprightBoxes":
        """Between the quarter turns, an object is taken to be its box's ellipse."""
        start, end = self.values[:, :2].astype(float), self.values[:, 2:]
        centers, halves = map_points(matrix, (start + end) / 2), np.sqrt((end - start) ** 2 @ matrix[:2, :2].T ** 2) / 2
        return UprightBoxes(np.concatenate([centers - halves, centers + halves], 1))

    def clipped(self, window: ArrayLike) -> "UprightBoxes":
        left, top, right, bottom = np.asarray(window, np.float32)
        return UprightBoxes(self.values.clip((left, top, left, top), (right, bottom, right, bottom)))

    def shared_areas(self, other: "UprightBoxes") -> np.ndarray:
        a, b = self.values.T[:, :, None], other.values.T
        width, height = ((np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i])).clip(0) for i in range(2))
        return width * height

    def nms(self, scores: np.ndarray, labels: np.ndarray, iou: float) -> np.ndarray:
        # OpenCV's, as importing torchvision would take longer than predicting on an image.
        rectangles, kept = np.hstack([self.values[:, :2], self.sides], dtype=float), [np.empty(0, int)]
        for label in np.unique(labels):
            own = np.flatnonzero(labels == label)
            kept.append(own[np.asarray(cv2.dnn.NMSBoxes(rectangles[own], scores[own], 0, iou), np.int64)])  # type: ignore[arg-type]
        joined = np.sort(np.concatenate(kept))
        return joined[np.argsort(-scores[joined], kind="stable")]
