"""One image's detections."""

from dataclasses import dataclass, field

import numpy as np

from r2mm.structures.instances import Instances


@dataclass(slots=True, eq=False)
class Detections(Instances):
    """Best first, in the image's pixels. ``labels`` index ``classes``.

    Attributes:
        scale: The network's pixels for each of the image's.
        plane: Where in a stack this is, as in ``{"z": 3}``.
    """

    PER_OBJECT = ("labels", "scores")

    scores: np.ndarray
    classes: tuple[str, ...] = ()
    scale: float = 1.0
    plane: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Each object's class."""
        return [self.classes[label] for label in self.labels]

    @property
    def oriented(self) -> np.ndarray | None:
        """For an oriented model, ``(n, 5)``: centre, long side, short side, and radians clockwise."""
        return self.shapes.values if self.shapes.KIND == "oriented" else None
