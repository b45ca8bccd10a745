"""The scale at which to see an image: one of another size may be a wider field, or the same one in more pixels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from r2mm.structures.inputs import ModelInput

ALIKE = 1.3  # sizes within this factor are like those of training, which zooms about as far
UNRECORDED_SIDES = (0.75, 2.5)  # of the input size: what counts as alike where a card has no sizes
MOST_SHRINKING, MOST_ENLARGING = 8, 4
LEAD = 1.1  # by which an unlikely scale's evidence must beat a likely one's
LEAST_EVIDENCE = 0.25


class Scale(NamedTuple):
    value: float  # the network's pixels for each of the image's
    reason: str = ""


def _native_scale(model: ModelInput, width: int, height: int) -> float:
    """That of a typical training image."""
    factor = model.image_sides[1] / max(width, height) if model.image_sides else 1
    return model.scale_for(width * factor, height * factor)


def known_scale(model: ModelInput, width: int, height: int, pixel_size: float | None) -> Scale | None:
    """The scale, unless only the network can tell."""
    long, usual = max(width, height), model.scale_for(width, height)
    if model.pixel_size and pixel_size:
        value = _native_scale(model, width, height) * pixel_size / model.pixel_size
        if 1 / ALIKE < value / usual < ALIKE:
            return Scale(usual)
        if value < MOST_ENLARGING * max(usual, 1):  # beyond that, one of the files has its units wrong
            return Scale(value, f"its pixels measure {pixel_size:.3g} m, and training's {model.pixel_size:.3g} m")
    if model.image_sides:
        alike = model.image_sides[0] / ALIKE <= long <= model.image_sides[2] * ALIKE
    else:
        alike = bool(model.scale) or UNRECORDED_SIDES[0] <= long / model.size <= UNRECORDED_SIDES[1]
    return Scale(usual) if alike else None


def _ladder(first: float, last: float) -> list[float]:
    """Both ends, and steps of at most √2 between them."""
    return np.geomspace(first, last, math.ceil(abs(math.log2(last / first)) * 2 - 1e-6) + 1).tolist()


def find_scale(model: ModelInput, width: int, height: int, evidence: Callable[[float], float]) -> Scale:
    """The scale at which the network is surest of what it sees, with the benefit of the doubt for the likely ones."""
    long, native = max(width, height), _native_scale(model, width, height)
    if model.image_sides:
        same_field = native * model.image_sides[1] / long
        ladder = _ladder(native, float(np.clip(same_field, native / MOST_SHRINKING, native * MOST_ENLARGING)))
        reasons = {native: f"a {'wider' if same_field < native else 'narrower'} field than training's"}
        if math.isclose(ladder[-1], same_field):
            reasons[ladder[-1]] = f"a field like training's, in {'more' if same_field < native else 'fewer'} pixels"
    else:
        ladder = _ladder(native, 1.0 if native < 1 else 0.25)
        reasons = {native: "a field like training's, in another number of pixels"}
    found = {value: evidence(value) for value in (native, *ladder[1:])}
    best = max(found, key=lambda value: found[value] * (LEAD if value in reasons else 1))
    if found[best] < LEAST_EVIDENCE:
        return Scale(native, f"nothing is clear at any scale, so it is taken as {reasons[native]}")
    return Scale(best, f"it looks like {reasons.get(best, 'another field, at another magnification')}")
