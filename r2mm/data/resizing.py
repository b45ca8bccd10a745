"""Bring an image to a network's input size. With ``exact``, each step commutes with a quarter turn."""

from typing import Any

import cv2
import numpy as np

from r2mm.structures.affine import for_opencv, scaling
from r2mm.structures.bands import GREY
from r2mm.structures.inputs import MULTIPLE


def resize(image: np.ndarray, width: int, height: int, exact: bool = False) -> np.ndarray:
    """``exact`` gives float32, because rounding to bytes goes differently once the image is turned."""
    if image.shape[:2] == (height, width):
        return image
    method = cv2.INTER_AREA if width <= image.shape[1] and height <= image.shape[0] else cv2.INTER_LINEAR
    dtype = np.float32 if exact else image.dtype
    # OpenCV averages four bands at most, and a large image has room in float32 for one.
    step = 1 if exact and image.size > 2**26 else 4
    parts = (np.ascontiguousarray(image[..., i : i + step], dtype) for i in range(0, image.shape[2], step))
    resized = [np.atleast_3d(cv2.resize(part, (width, height), interpolation=method)) for part in parts]
    return resized[0] if len(resized) == 1 else np.dstack(resized)


def letterbox(
    image: np.ndarray, scale: float, exact: bool = False, multiple: int = MULTIPLE
) -> tuple[np.ndarray, np.ndarray]:
    """Scale, and centre on the smallest grey canvas that the network takes. Gives it, and the map onto it."""
    step = 2 if exact else 1  # even sides leave equal margins
    height, width = (max(round(side * scale / step), 1) * step for side in image.shape[:2])
    spare_x, spare_y = -width % multiple, -height % multiple
    canvas = resized = resize(image, width, height, exact)
    left, top = spare_x // 2, spare_y // 2
    if spare_x or spare_y:
        canvas = np.full((height + spare_y, width + spare_x, image.shape[2]), GREY, resized.dtype)
        canvas[top : top + height, left : left + width] = resized
    return canvas, scaling((width / image.shape[1], height / image.shape[0]), (left, top))


def center_crop(image: np.ndarray, size: int, share: float = 1.0, exact: bool = False) -> np.ndarray:
    """The central ``size`` square, once ``share`` of the short side has that length."""
    scale = size / share / min(image.shape[:2])
    top, left = (max(round((side * scale - size) / 2), 0) for side in image.shape[:2])
    return resize(image, size + 2 * left, size + 2 * top, exact)[top : top + size, left : left + size]


def warp(image: np.ndarray, matrix: np.ndarray, out: np.ndarray, repeat_edge: bool = False) -> np.ndarray:
    """Resample into ``out`` through one of ``structures.affine``'s maps. Outside is grey, unless the edge repeats."""
    border: dict[str, Any] = dict(borderMode=cv2.BORDER_REPLICATE) if repeat_edge else dict(borderValue=[GREY] * 4)
    geometry = for_opencv(matrix), out.shape[1::-1]
    if image.shape[2] == 3:
        return cv2.warpAffine(image, *geometry, out, **border)
    for first in range(0, image.shape[2], 4):  # OpenCV takes four bands at most
        out[..., first : first + 4] = np.atleast_3d(cv2.warpAffine(image[..., first : first + 4], *geometry, **border))
    return out
