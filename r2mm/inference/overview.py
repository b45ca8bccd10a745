"""A small picture of a scene, put together from its tiles, as reading the scene again would take long."""

import numpy as np

from r2mm.data.images import View
from r2mm.data.resizing import resize
from r2mm.structures.affine import map_bounds
from r2mm.structures.bands import GREY


class Overview:
    def __init__(self, view: View, long_side: int) -> None:
        size = np.array([view.width, view.height])
        width, height = (size * long_side / size.max()).round().clip(1).astype(int)
        self.factors = np.tile((width, height) / size, 2)
        self.pixels = np.full((height, width, view.bands.channels), GREY, np.uint8)

    def paint(self, window: np.ndarray, canvas: np.ndarray, to_canvas: np.ndarray) -> None:
        left, top, right, bottom = map_bounds(to_canvas, window).round().astype(int)
        shown = canvas[top:bottom, left:right]
        left, top, right, bottom = (window * self.factors).round().astype(int).tolist()
        if left < right and top < bottom:
            self.pixels[top:bottom, left:right] = resize(shown, right - left, bottom - top)
