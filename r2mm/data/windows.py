"""Windows over an image. They look the same from every side, so a turned image has the turned windows."""

import math

import numpy as np


def _spans(length: int, window: int, overlap: float, most: float) -> list[tuple[int, int]]:
    spare = length - window
    if spare <= 0:
        return [(0, length)]
    count = int(min(math.ceil(spare / (window - overlap)) + 1, most))
    count += count % 2 and spare % 2  # a middle span could not be centred
    starts = [spare * i // (count - 1) for i in range((count + 1) // 2)]
    return [(start, start + window) for start in sorted({*starts, *(spare - start for start in starts)})]


def windows(width: int, height: int, side: int, overlap: float, most: float = math.inf) -> np.ndarray:
    """xyxy windows of this ``side`` that cover the image, or about ``most`` along each axis, spread over it."""
    columns, rows = (_spans(length, side, overlap, most) for length in (width, height))
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])
