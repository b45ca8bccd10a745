"""What turns a network's candidates into objects that can be counted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """A candidate has one class, its best. It stays if it passes that class's score, and NMS across classes.

    Attributes:
        scores: One for each class.
        iou: The overlap above which two boxes are one object.
    """

    scores: tuple[float, ...]
    iou: float
