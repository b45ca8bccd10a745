"""8-bit RGB with one range for all bands, for the callers that do not take a `View` yet."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from r2mm.data.images.measuring import measure_bands
from r2mm.data.images.opening import open_image
from r2mm.data.images.pictures import picture, read_image
from r2mm.data.images.view import View
from r2mm.structures.bands import Bands

Intensity = tuple[float, float]


def as_rgb(source: Any, intensity: Intensity | None = None) -> np.ndarray:
    if intensity is None:
        return read_image(source)
    return picture(View(open_image(source), Bands(intensity=(tuple(intensity),) * 3)).read())  # type: ignore[arg-type]


def measure_intensity(paths: Iterable[Any]) -> Intensity | None:
    intensity = measure_bands(paths).intensity
    return intensity[0] if intensity else None
