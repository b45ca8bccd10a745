"""The objects in one image: boxes, and whatever else is known of each, indexed together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from r2mm.structures.boxes import Boxes

Self = TypeVar("Self", bound="Instances")


@dataclass(slots=True, eq=False)
class Instances:
    """Labels and detections are both these. A subclass lists its further arrays in ``PER_OBJECT``."""

    PER_OBJECT: ClassVar[tuple[str, ...]] = ("labels",)

    shapes: Boxes
    labels: np.ndarray  # int64 (n,)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self: Self, chosen: int | slice | np.ndarray) -> Self:
        rows = np.atleast_1d(np.arange(len(self))[chosen])
        present = (name for name in self.PER_OBJECT if getattr(self, name) is not None)
        return replace(self, shapes=self.shapes[rows], **{name: _take(getattr(self, name), rows) for name in present})

    @property
    def boxes(self) -> np.ndarray:
        """``(n, 4)``: upright xyxy, whatever the kind of box."""
        return self.shapes.bounds

    @property
    def corners(self) -> np.ndarray:
        """``(n, 4, 2)``, clockwise on screen."""
        return self.shapes.corners

    def moved(self: Self, matrix: np.ndarray) -> Self:
        return replace(self, shapes=self.shapes.moved(matrix))

    def clipped(self: Self, window: ArrayLike) -> Self:
        """Cut to an xyxy window, without those that lie outside it."""
        cut = replace(self, shapes=self.shapes.clipped(window))
        return cut[cut.shapes.areas > 0]


def _take(values: Any, rows: np.ndarray) -> Any:
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]


def joined(parts: Sequence[Self]) -> Self:
    """The objects of all, with what the first says of the image. Only arrays are joined."""
    first = parts[0]
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        if isinstance(getattr(first, name), np.ndarray)
        else None
        for name in first.PER_OBJECT
    }
    return replace(first, shapes=first.shapes.joined([part.shapes for part in parts]), **arrays)  # type: ignore[arg-type]
