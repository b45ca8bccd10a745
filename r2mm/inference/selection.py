"""Which of a network's candidates become detections: for counting, or for COCO's AP."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.structures.boxes import Boxes
from r2mm.structures.thresholds import Thresholds


@dataclass(frozen=True)
class Counting:
    """Each object once, under its best class."""

    BY_CLASS: ClassVar[bool] = False

    thresholds: Thresholds
    limit: int | None = None

    @property
    def min_score(self) -> float:
        return min(self.thresholds.scores)

    def __call__(self, shapes: Boxes, scores: np.ndarray) -> Detections:
        candidates = Detections(shapes, scores.argmax(1), scores.max(1))
        if self.limit and len(candidates) > 10 * self.limit:
            candidates = candidates[np.argsort(-candidates.scores, kind="stable")[: 10 * self.limit]]
        return self.thresholds.apply(candidates)


@dataclass(frozen=True)
class Ranking:
    """COCO's protocol: a box under every class that it might be, NMS within each class, and the best ``limit``."""

    BY_CLASS: ClassVar[bool] = True

    min_score: float
    iou: float  # 1 where the network has done its own NMS
    limit: int

    def __call__(self, shapes: Boxes, scores: np.ndarray) -> Detections:
        points, labels = np.nonzero(scores > self.min_score)
        order = np.argsort(-scores[points, labels], kind="stable")
        # NMS takes quadratic time, and the best candidates alone mostly reach the limit.
        for considered in (4 * self.limit, 16 * self.limit, 100 * self.limit):
            rows, columns = points[order[:considered]], labels[order[:considered]]
            found = Detections(shapes[rows], columns, scores[rows, columns])
            if self.iou < 1:
                found = found[found.shapes.nms(found.scores, found.labels, self.iou)]
            if len(found) >= self.limit or considered >= len(order):
                break
        return found[: self.limit]


Selection = Counting | Ranking
