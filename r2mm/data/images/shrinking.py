"""Averaging a whole image down, without holding it whole."""

from collections.abc import Callable

import cv2
import numpy as np

from r2mm.data.images.raster import BLOCK_VALUES, Raster, Window


def shrink(raster: Raster, read: Callable[[Window | None], np.ndarray], width: int, height: int) -> np.ndarray:
    """Each pixel of the result is the mean of the area that it covers."""
    if raster.width * raster.height * raster.bands <= 5 * BLOCK_VALUES:
        pixels = read(None)
        parts = [pixels[..., first : first + 4] for first in range(0, pixels.shape[2], 4)]  # OpenCV's limit
        return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA) for part in parts])
    corner = read((0, 0, 1, 1))
    result = np.zeros((height, width, corner.shape[2]), np.float32)
    for left, top, right, bottom in raster.blocks():
        block = read((left, top, right, bottom))
        row, down = _shares(top, bottom, height / raster.height, height)
        rows = (down @ block.reshape(len(block), -1).astype(np.float32, copy=False)).reshape(
            len(down), right - left, -1
        )
        for start in range(left, right, 1024):  # in parts, as most of a wide matrix of shares would be zero
            column, across = _shares(start, min(start + 1024, right), width / raster.width, width)
            part = np.tensordot(across, rows[:, start - left : start - left + 1024], (1, 1))
            result[row : row + len(down), column : column + len(across)] += part.swapaxes(0, 1)
    return (result.round() if corner.dtype == np.uint8 else result).clip(0, 255).astype(corner.dtype)


def _shares(start: int, stop: int, factor: float, size: int) -> tuple[int, np.ndarray]:
    """The first pixel of the result that a run of pixels touches, and how much of each one each of them covers."""
    edges = np.arange(start, stop + 1) * factor
    targets = np.arange(int(edges[0]), min(int(np.ceil(edges[-1])), size))[:, None]
    return int(edges[0]), np.diff(edges.clip(targets, targets + 1)).astype(np.float32)
