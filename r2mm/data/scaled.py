"""Training images at about the scale at which the network sees them, from memory where they fit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from r2mm.data.images import View, open_image
from r2mm.data.resizing import resize
from r2mm.data.samples import Sample
from r2mm.machine import cores
from r2mm.structures.affine import scaling
from r2mm.structures.bands import Bands

CACHE_BYTES = 2 * 2**30
MOST_RECENT = 16


class ScaledImages:
    """Holds as many as fit, read before a loader's workers fork, so that they share them.

    Args:
        scales: For each sample. None is enlarged.
        reuse: Also keep the last ``recent_count`` of the others, for a caller that comes back to them.
    """

    def __init__(self, samples: Sequence[Sample], bands: Bands, scales: np.ndarray, reuse: bool = False) -> None:
        self.samples, self.bands, self.scales = samples, bands, np.minimum(scales, 1)
        self.dtype = np.float32 if bands.intensity else np.uint8
        sides = np.array([(sample.width, sample.height) for sample in samples]).reshape(-1, 2)
        sizes = sides.prod(1) * self.scales**2 * bands.channels * np.dtype(self.dtype).itemsize
        order = np.argsort(sizes, kind="stable")
        fitting = order[sizes[order].cumsum() <= CACHE_BYTES].tolist()
        with ThreadPoolExecutor(cores()) as pool:
            self.cache = dict(zip(fitting, pool.map(lambda i: self._whole(i, self._view(i)), fitting), strict=True))
        self.all_fit = len(fitting) == len(samples)
        self.recent_count = int(np.clip(CACHE_BYTES / 2 / np.median(sizes), 2, MOST_RECENT)) if reuse else 0
        self._recent: dict[int, np.ndarray | View] = {}

    def _view(self, index: int) -> View:
        return View(open_image(self.samples[index].path), self.bands)

    def _whole(self, index: int, view: View) -> np.ndarray:
        return view.overview(max(round(max(view.width, view.height) * self.scales[index]), 1))

    def _source(self, index: int) -> np.ndarray | View:
        if index in self.cache:
            return self.cache[index]
        if (source := self._recent.pop(index, None)) is None:
            view = self._view(index)
            source = view if view.raster.is_windowed and self.recent_count else self._whole(index, view)
        self._recent[index] = source
        if len(self._recent) > self.recent_count:
            del self._recent[next(iter(self._recent))]
        return source

    def around(self, index: int, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pixels that cover an xyxy window inside the image, and the map from them to the image."""
        source, sample = self._source(index), self.samples[index]
        if isinstance(source, np.ndarray):
            pixels, start, sides = source, np.zeros(2), np.array([sample.width, sample.height])
        else:
            start, end = np.floor(window[:2]).astype(int), np.ceil(window[2:]).astype(int)
            sides = end - start
            width, height = np.ceil(sides * self.scales[index]).astype(int).tolist()
            pixels = resize(source.read((*start.tolist(), *end.tolist())), width, height)
        return pixels.astype(self.dtype, copy=False), scaling(sides / pixels.shape[1::-1], start)
