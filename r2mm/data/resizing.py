"""Bring an image to a network's input size. With ``exact``, each step commutes with a quarter turn."""

from dataclasses import dataclass

import cv2
import numpy as np

GREY = 114
MULTIPLE = 32


def resize(image: np.ndarray, width: int, height: int, exact: bool = False) -> np.ndarray:
    """``exact`` gives float32, because rounding to bytes goes differently once the image is turned."""
    shrinks = width <= image.shape[1] and height <= image.shape[0]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    if not exact:
        return np.atleast_3d(cv2.resize(image, (width, height), interpolation=method))
    planes = (image[..., i].astype(np.float32) for i in range(image.shape[2]))  # one at a time: they are large
    return np.dstack([cv2.resize(plane, (width, height), interpolation=method) for plane in planes])


def _scaled_sides(image: np.ndarray, scale: float, step: int) -> tuple[int, int]:
    height, width = (max(round(side * scale / step), 1) * step for side in image.shape[:2])
    return width, height


@dataclass(frozen=True)
class Placement:
    """Where an image lies on its canvas: ``canvas = image * scale + margin``, as (x, y)."""

    scale: tuple[float, float]
    margin: tuple[int, int]
    size: tuple[int, int]  # of the image

    def place(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * (self.scale * 2) + self.margin * 2

    def restore(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes on the canvas as boxes inside the image."""
        return ((boxes - self.margin * 2) / (self.scale * 2)).clip(0, self.size * 2).astype(np.float32)


def letterbox(image: np.ndarray, scale: float, exact: bool = False) -> tuple[np.ndarray, Placement]:
    """Scale, and centre on the smallest grey canvas whose sides are multiples of 32."""
    width, height = _scaled_sides(image, scale, 2 if exact else 1)  # even sides leave equal margins
    spare_x, spare_y = -width % MULTIPLE, -height % MULTIPLE
    left, top = spare_x // 2, spare_y // 2
    borders = (top, spare_y - top, left, spare_x - left)
    canvas = cv2.copyMakeBorder(resize(image, width, height, exact), *borders, cv2.BORDER_CONSTANT, value=[GREY] * 3)
    size = (image.shape[1], image.shape[0])
    return canvas, Placement((width / size[0], height / size[1]), (left, top), size)


def center_crop(image: np.ndarray, size: int, share: float = 1.0, exact: bool = False) -> np.ndarray:
    """The central ``size`` square, once ``share`` of the short side has that length."""
    scale = size / share / min(image.shape[:2])
    top, left = (max(round((side * scale - size) / 2), 0) for side in image.shape[:2])
    return resize(image, size + 2 * left, size + 2 * top, exact)[top : top + size, left : left + size]


def with_channels(rgb: np.ndarray, channels: int) -> np.ndarray:
    """``(H, W, 3)`` as it is, or in grey as ``(H, W, 1)``."""
    return rgb if channels == 3 else cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None]
