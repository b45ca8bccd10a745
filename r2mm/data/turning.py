"""Turn images and their labels counter-clockwise."""

from dataclasses import replace

import numpy as np

from r2mm.data.resizing import warp
from r2mm.data.samples import Sample
from r2mm.structures.affine import turning_image


def turn_image(image: np.ndarray, degrees: int) -> np.ndarray:
    """Between the quarter turns the size is kept, so objects keep their scale and the corners are cut."""
    if degrees % 90 == 0:
        return np.ascontiguousarray(np.rot90(image, degrees // 90))
    return warp(image, turning_image(degrees, image.shape[1], image.shape[0])[0], np.empty(image.shape, image.dtype))


def turn_sample(sample: Sample, degrees: int) -> Sample:
    """The labels for ``turn_image``. An object that is mostly cut off counts neither way."""
    matrix, (width, height) = turning_image(degrees, sample.width, sample.height)
    turned = replace(sample.moved(matrix), width=width, height=height)
    if degrees % 90 == 0:
        return turned
    frame = (0, 0, width, height)
    return replace(turned, difficult=turned.difficult | (turned.shapes.share_inside(frame) < 0.5)).clipped(frame)
