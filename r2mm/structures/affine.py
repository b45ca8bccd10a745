"""Maps of the image plane, as 3×3 matrices that compose with ``@``. A pixel's corners have whole coordinates."""

import math

import numpy as np
from numpy.typing import ArrayLike


def scaling(scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> np.ndarray:
    """``point * scale + shift``, each a number or (x, y)."""
    matrix = np.zeros(9)
    matrix[0:5:4], matrix[2:6:3], matrix[8] = scale, shift, 1
    return matrix.reshape(3, 3)


_TO_CENTERS, _FROM_CENTERS = scaling(1, -0.5), scaling(1, 0.5)


def turning(degrees: float) -> np.ndarray:
    """Counter-clockwise on screen, about the origin."""
    cos, sin = (round(function(math.radians(degrees)), 15) for function in (math.cos, math.sin))
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def turning_image(degrees: int, width: int, height: int) -> tuple[np.ndarray, tuple[int, int]]:
    """The map that turns an image about its centre, and the new size: only an odd quarter turn changes that."""
    size = (height, width) if degrees % 180 == 90 else (width, height)
    return scaling(1, np.divide(size, 2)) @ turning(degrees) @ scaling(1, (-width / 2, -height / 2)), size


def map_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def map_bounds(matrix: np.ndarray, window: np.ndarray) -> np.ndarray:
    """The xyxy window around another, once that is mapped."""
    corners = map_points(matrix, window[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2))
    return np.concatenate([corners.min(0), corners.max(0)])


def for_opencv(matrix: np.ndarray) -> np.ndarray:
    """The 2×3 matrix for ``cv2.warpAffine``, whose whole coordinates are the pixels' centres."""
    return _TO_CENTERS[:2] @ matrix @ _FROM_CENTERS
