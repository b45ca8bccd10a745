"""Where training's crops lie: most around an object, more often a rare one, and the rest anywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from r2mm.data.samples import Sample

AROUND_OBJECTS = 0.8
OVERHANG = 0.1  # of half a crop, beyond the image's edge, so that the network learns what padding is


def _drawn(cumulative: np.ndarray, rng: Any, count: int | None = None) -> Any:
    return np.searchsorted(cumulative, rng.random(count) * cumulative[-1], "right")


class CropChooser:
    """Its draws come from NumPy's global generator, which the sampler seeds."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        counts = np.bincount(np.concatenate([sample.labels for sample in samples]))
        self.objects = [(counts[sample.labels] ** -0.5).cumsum() for sample in samples]
        # A crop of a crowded image holds many objects, so each needs fewer crops of its own.
        around = np.array([weights[-1] / len(weights) ** 0.5 if len(weights) else 0 for weights in self.objects])
        areas = np.array([sample.width * sample.height for sample in samples], float)
        around *= AROUND_OBJECTS / (around.sum() or 1)
        weights = around + (1 - AROUND_OBJECTS) * areas / areas.sum()
        self.images, self.share_around = weights.cumsum(), around / weights

    def image(self) -> int:
        return int(_drawn(self.images, np.random))

    def image_from_pool(self, pool_seed: Sequence[int], size: int) -> int:
        """As likely as by ``image``, but one of a few for each seed, so that a decoded image gives many crops."""
        return int(np.random.choice(_drawn(self.images, np.random.default_rng(pool_seed), size)))

    def center(self, index: int, reach: np.ndarray) -> np.ndarray:
        """Of a crop that reaches this far to each side, in the image's pixels."""
        sample = self.samples[index]
        sides = np.array([sample.width, sample.height])
        low, high = reach * (1 - OVERHANG), sides - reach * (1 - OVERHANG)
        anywhere = low + (high - low) * np.random.rand(2)
        if np.random.rand() >= self.share_around[index]:
            return anywhere
        box = sample.shapes[_drawn(self.objects[index], np.random, 1)].bounds[0]
        slack = np.maximum(np.abs(reach - (box[2:] - box[:2]) / 2), reach / 4)
        near = (box[:2] + box[2:]) / 2 + slack * np.random.uniform(-1, 1, 2)
        return np.where(low < high, near.clip(low, high), anywhere)
