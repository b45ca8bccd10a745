"""Any bands as 8-bit RGB, for people to look at."""

import colorsys
from typing import Any

import numpy as np

from r2mm.data.images.opening import open_image
from r2mm.data.images.view import View
from r2mm.structures.bands import Bands


def picture(pixels: np.ndarray) -> np.ndarray:
    """Show a View's pixels. Of three or four bands, the first three are RGB; two, or more than four, get a hue each."""
    bands = pixels.shape[2]
    if bands in (3, 4):
        shown = pixels[..., :3]
    else:
        hues = [colorsys.hsv_to_rgb((1 / 3 + band / bands) % 1, bands > 1, 1) for band in range(bands)]
        shown = np.zeros((*pixels.shape[:2], 3), np.float32)
        for band, hue in enumerate(np.array(hues, np.float32)):
            np.maximum(shown, pixels[..., band, None] * hue, out=shown)
    return np.ascontiguousarray(shown if shown.dtype == np.uint8 else shown.round().clip(0, 255), np.uint8)


def read_image(source: Any) -> np.ndarray:
    """uint8 RGB (H, W, 3). A deep image is scaled by its own range."""
    raster = open_image(source)
    count = raster.bands - raster.has_alpha
    return picture(View(raster, Bands(count, 3 if count == 1 else count)).read())
