"""What every kind of box can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

Self = TypeVar("Self", bound="Boxes")


class Boxes(ABC):
    """``n`` boxes in an image's pixels, as float32 ``values`` ``(n, COLUMNS)``. A window is one upright xyxy box."""

    KIND: ClassVar[str]  # as users name it
    COLUMNS: ClassVar[int]
    TURNS_FREELY: ClassVar[bool]  # whether a box still fits its object after a turn by any angle
    __slots__ = ("values",)

    def __init__(self, values: ArrayLike = ()) -> None:
        self.values = np.asarray(values, np.float32).reshape(-1, self.COLUMNS)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self: Self, chosen: Any) -> Self:
        return type(self)(self.values[chosen])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.values!r})"

    @classmethod
    def joined(cls: type[Self], parts: Sequence["Boxes"]) -> Self:
        return cls(np.concatenate([part.values for part in parts]) if parts else ())

    @classmethod
    @abstractmethod
    def around(cls: type[Self], outlines: Sequence[ArrayLike] | np.ndarray) -> Self:
        """The smallest box around each set of points ``(k, 2)``."""

    @property
    @abstractmethod
    def corners(self) -> np.ndarray:
        """``(n, 4, 2)``, clockwise on screen."""

    @property
    @abstractmethod
    def bounds(self) -> np.ndarray:
        """``(n, 4)``: the upright xyxy box around each."""

    @property
    @abstractmethod
    def sides(self) -> np.ndarray:
        """``(n, 2)``."""

    @property
    def centers(self) -> np.ndarray:
        return self.bounds.reshape(-1, 2, 2).mean(1)

    @property
    def areas(self) -> np.ndarray:
        return self.sides.prod(1)

    @abstractmethod
    def moved(self: Self, matrix: np.ndarray) -> Self:
        """The boxes after one of ``structures.affine``'s maps."""

    @abstractmethod
    def clipped(self: Self, window: ArrayLike) -> Self:
        """The box, at the same angle, around what lies inside the window. It has no area if nothing does."""

    @abstractmethod
    def shared_areas(self: Self, other: Self) -> np.ndarray:
        """``(n, m)``: the area that each box has in common with each of ``other``."""

    @abstractmethod
    def nms(self, scores: np.ndarray, labels: np.ndarray, iou: float) -> np.ndarray:
        """Indices, best first, of the boxes that no better, kept box of their label overlaps by more than ``iou``."""

    def iou(self: Self, other: Self) -> np.ndarray:
        """``(n, m)``."""
        shared = self.shared_areas(other)
        return shared / np.maximum(self.areas[:, None] + other.areas - shared, 1e-9)

    def share_inside(self, window: ArrayLike) -> np.ndarray:
        """How much of each box's area lies inside the window, from 0 to 1."""
        left, top, right, bottom = np.asarray(window, float)
        frame = self.around([[(left, top), (right, top), (right, bottom), (left, bottom)]])
        return self.shared_areas(frame)[:, 0] / np.maximum(self.areas, 1e-9)
