"""Averaging a whole image down, without holding it whole."""

from collections.abc import Callable

import cv2
import numpy as np

from r2mm.data.images.raster import BLOCK_VALUES, Raster, Window

_RUN = 32  # pixels at a time, as most of a larger matrix of shares would be zero


def shrink(raster: Raster, read: Callable[[Window | None], np.ndarray], width: int, height: int) -> np.ndarray:
    """Each pixel of the result is the mean of the area that it covers."""
    if raster.width * raster.height * raster.bands <= 5 * BLOCK_VALUES:
        pixels = read(None)
        parts = [pixels[..., first : first + 4] for first in range(0, pixels.shape[2], 4)]  # OpenCV's limit
        return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA) for part in parts])
    corner = read((0, 0, 1, 1))
    bands, down_factor = corner.shape[2], height / raster.height
    result = np.zeros((height, width * bands), np.float32)
    for left, top, right, bottom in raster.blocks():
        block, (first, down) = read((left, top, right, bottom)), _shares(top, bottom, down_factor, height)
        rows = np.zeros((len(down), (right - left) * bands), np.float32)
        for start in range(top, bottom, _RUN):
            row, shares = _shares(start, min(start + _RUN, bottom), down_factor, height)
            run = block[start - top : start - top + _RUN].reshape(-1, rows.shape[1]).astype(np.float32, copy=False)
            rows[row - first : row - first + len(shares)] += shares @ run
        for start in range(left, right, _RUN):
            column, shares = _shares(start, min(start + _RUN, right), width / raster.width, width)
            run = rows[:, (start - left) * bands : (start - left + _RUN) * bands]
            part = run @ np.kron(shares.T, np.eye(bands, dtype=np.float32))
            result[first : first + len(rows), column * bands : column * bands + part.shape[1]] += part
    if corner.dtype == np.uint8:
        result.round(out=result)
    return result.clip(0, 255, out=result).astype(corner.dtype, copy=False).reshape(height, width, bands)


def _shares(start: int, stop: int, factor: float, size: int) -> tuple[int, np.ndarray]:
    """The first pixel of the result that a run of pixels touches, and how much of each one each of them covers."""
    edges = np.arange(start, stop + 1) * factor
    targets = np.arange(int(edges[0]), min(int(np.ceil(edges[-1])), size))[:, None]
    return int(edges[0]), np.diff(edges.clip(targets, targets + 1)).astype(np.float32)
