"""Boxes at any angle."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from r2mm.structures.affine import map_points
from r2mm.structures.boxes import rectangles
from r2mm.structures.boxes.base import Boxes
from r2mm.structures.boxes.suppression import Suppression

SEAM = 5e-7  # radians: an angle this near either end of its range is the lower end, rounded


def _canonical(rows: np.ndarray) -> np.ndarray:
    width, height = rows[:, 2:4].astype(np.float32).T
    angles = rows[:, 4] + (width < height) * (np.pi / 2)
    period = np.where(width == height, np.pi / 2, np.pi)
    angles -= np.round(angles / period) * period
    lowest = np.nextafter((-period / 2).astype(np.float32), np.float32(0))  # float32's own −π/2 is out of range
    angles = np.where(np.abs(angles.astype(np.float32)) > period / 2 - SEAM, lowest, angles)
    return np.column_stack([rows[:, :2], np.maximum(width, height), np.minimum(width, height), angles])


def _smallest_around(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """For each set of ``points`` ``(n, k, 2)``, the smallest box at one of its ``angles`` ``(n, choices)``."""
    turns = np.exp(1j * angles)
    turned = (points[..., 0] + 1j * points[..., 1]).T[:, :, None] / turns
    low, high = (reduce(turned.real, 0) + 1j * reduce(turned.imag, 0) for reduce in (np.min, np.max))
    centers, sides = (low + high) / 2 * turns, high - low
    # The perimeter settles ties, so that a box's cut-off corner keeps the box's angle.
    best = (sides.real * sides.imag + 1e-4 * (sides.real + sides.imag) ** 2).argmin(1)
    return np.stack([centers.real, centers.imag, sides.real, sides.imag, angles], 2)[np.arange(len(best)), best]


def _around_few(points: np.ndarray) -> np.ndarray:
    """The smallest box has a side along the line through two of the points."""
    starts, ends = np.triu_indices(points.shape[1], 1)
    lines = points[:, ends] - points[:, starts]
    return _smallest_around(points, np.arctan2(lines[..., 1], lines[..., 0]))


def _around_many(points: np.ndarray) -> np.ndarray:
    # OpenCV works in float32, so it is given small numbers and asked only for the angle.
    degrees = [cv2.minAreaRect((outline - outline[0]).astype(np.float32))[2] for outline in points]
    return _smallest_around(points, np.radians(degrees)[:, None])


class OrientedBoxes(Boxes):
    """``values`` are the centre's x and y, the long side, the short side, and the long side's angle.

    The angle is in radians, clockwise on screen, in [−π/2, π/2): mmrotate's ``le90``. A square's is in [−π/4, π/4).
    Boxes may be given with their sides in either order and at any angle.
    """

    KIND, COLUMNS, TURNS_FREELY = "oriented", 5, True
    __slots__ = ()

    def __init__(self, values: ArrayLike = ()) -> None:
        super().__init__(_canonical(np.asarray(values, float).reshape(-1, self.COLUMNS)))

    @classmethod
    def around(cls, outlines: Sequence[ArrayLike] | np.ndarray) -> "OrientedBoxes":
        outlines = [np.asarray(points, float) for points in outlines]
        counts, rows = np.array([len(points) for points in outlines]), np.empty((len(outlines), cls.COLUMNS))
        for count in set(counts.tolist()):
            alike = np.flatnonzero(counts == count)
            rows[alike] = (_around_few if 2 <= count <= 4 else _around_many)(np.array([outlines[i] for i in alike]))
        return cls(rows)

    @property
    def _rows(self) -> np.ndarray:
        return self.values.astype(float)

    @property
    def corners(self) -> np.ndarray:
        return np.ascontiguousarray(np.transpose(rectangles.corners_of(self._rows)), np.float32)

    @property
    def bounds(self) -> np.ndarray:
        return rectangles.bounds_of(self._rows).astype(np.float32)

    @property
    def centers(self) -> np.ndarray:
        return self.values[:, :2]

    @property
    def sides(self) -> np.ndarray:
        return self.values[:, 2:4]

    @property
    def angles(self) -> np.ndarray:
        return self.values[:, 4]

    def moved(self, matrix: np.ndarray) -> "OrientedBoxes":
        """Unequal scales skew a box. Its two sides then settle the angle between them, the longer having more say."""
        rows, (x_axis, y_axis) = self._rows, matrix[0, :2] + 1j * matrix[1, :2]
        cos, sin = np.cos(rows[:, 4]), np.sin(rows[:, 4])
        along, across = rows[:, 2] * (cos * x_axis + sin * y_axis), rows[:, 3] * (cos * y_axis - sin * x_axis)
        angles = np.angle(along**2 - across**2) / 2
        back = np.exp(-1j * angles)
        sides = np.abs([(along * back).real, (across * back).imag])
        return OrientedBoxes(np.column_stack([map_points(matrix, rows[:, :2]), *sides, angles]))

    def clipped(self, window: ArrayLike) -> "OrientedBoxes":
        """The corners of a box that was cut at a slant still reach out of the window."""
        rows, (crossing, parts) = self._rows, self._crossing(window)
        is_seen = rectangles.shared_area(parts, rows[crossing]) > 0
        cut, gone = crossing[is_seen], crossing[~is_seen]
        low, high = rectangles.shared_extent(rows[cut], parts[is_seen])
        shifts = ((low + high) / 2 @ [1, 1j]) * np.exp(1j * rows[cut, 4])
        rows[cut, :4] = np.column_stack([rows[cut, 0] + shifts.real, rows[cut, 1] + shifts.imag, high - low])
        rows[gone, :2], rows[gone, 2:4] = parts[~is_seen, :2], 0
        return OrientedBoxes(rows)

    def share_inside(self, window: ArrayLike) -> np.ndarray:
        shares, (crossing, parts) = (self.areas > 0).astype(np.float32), self._crossing(window)
        shares[crossing] = rectangles.shared_area(parts, self._rows[crossing]) / self.areas[crossing].clip(min=1e-9)
        return shares.clip(max=1)

    def _crossing(self, window: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the boxes that are not wholly inside, and as rows the window's part within their bounds."""
        bounds, (low, high) = rectangles.bounds_of(self._rows), np.asarray(window, float).reshape(2, 2)
        inside = bounds.clip(np.tile(low, 2), np.tile(high, 2))
        crossing = np.flatnonzero((inside != bounds).any(1))
        starts, ends = inside[crossing, :2], inside[crossing, 2:]
        return crossing, np.column_stack([(starts + ends) / 2, ends - starts, np.zeros(len(crossing))])

    def shared_areas(self, other: "OrientedBoxes") -> np.ndarray:
        a, b, areas = self._rows, other._rows, np.zeros((len(self), len(other)), np.float32)
        for i, j in rectangles.meeting_pairs(rectangles.bounds_of(a), rectangles.bounds_of(b)):
            areas[i, j] = np.minimum(rectangles.shared_area(a[i], b[j]), np.minimum(self.areas[i], other.areas[j]))
        return areas

    def nms(self, scores: np.ndarray, labels: np.ndarray, iou: float) -> np.ndarray:
        order = np.argsort(-scores, kind="stable")
        if iou >= 1:  # which rounding could let equal boxes pass
            return order
        return order[Suppression(self._rows[order], labels[order], iou).kept(np.arange(len(order)))]
