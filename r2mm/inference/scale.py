"""The scale at which to see an image: one of another size may be a wider field, or the same one in more pixels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.inference.probing import CLEAR, Look, Probe, Sight, is_decisive
from r2mm.structures.inputs import ModelInput

ALIKE = 1.2  # sizes within this factor are like those of training, which zooms at least as far
MOST_SHRINKING, MOST_ENLARGING, HALF_STEP = 8, 4, 2**0.5
PROBE_SIDE, WIDE_SPREAD = 256, 6
# The odds of a scale between the two likely ones, and of any other, against those.
BETWEEN, BEYOND = 0.75, 0.5
PLAUSIBLE = 0.45  # how decisive a scale must be, once it has beaten its neighbours
FAINT = 0.1  # a strength below which nothing was seen


class Scale(NamedTuple):
    value: float  # the network's pixels for each of the image's
    reason: str = ""


def _native_scale(model: ModelInput, width: int, height: int) -> float:
    """That of a typical training image."""
    factor = model.image_sides[1] / max(width, height) if model.image_sides else 1
    return model.scale_for(width * factor, height * factor)


def known_scale(model: ModelInput, width: int, height: int, pixel_size: float | None) -> Scale | None:
    """The scale, unless only the network can tell."""
    usual = model.scale_for(width, height)
    if model.pixel_size and pixel_size:
        value = _native_scale(model, width, height) * pixel_size / model.pixel_size
        if 1 / ALIKE < value / usual < ALIKE:
            return Scale(usual)
        if value / usual > 1e-3 and value < MOST_ENLARGING * max(usual, 1):  # or a file has its units wrong
            return Scale(value, f"its pixels measure {pixel_size:.3g} m, and training's {model.pixel_size:.3g} m")
    if model.image_sides and model.image_sides[0] / ALIKE <= max(width, height) <= model.image_sides[2] * ALIKE:
        return Scale(usual)
    return None


def _refined(probe: Probe, best: Sight) -> float:
    """Steps of 2 can miss the best scale by enough to lose objects."""
    if best.strength < CLEAR:
        return best.scale
    return probe.best({best.scale / HALF_STEP: BETWEEN, best.scale: 1, best.scale * HALF_STEP: BETWEEN}).scale


def _with_sizes(probe: Probe, native: float, same_field: float) -> float | None:
    """Two scales are likely. ``None`` if nothing is clear at any."""
    least, most = native / MOST_SHRINKING, native * MOST_ENLARGING
    last = float(np.clip(same_field, least, most))
    likely = {native: 1.0} | ({same_field: 1.0} if last == same_field else {})
    if same_field < native:  # most large images are wider fields, which a few scales are enough to show
        nearby = {scale: BETWEEN for scale in (native / 2, native / HALF_STEP) if scale > ALIKE * same_field}
        best = probe.best(nearby | likely | {2 * native: BEYOND})
        if best.scale == native and is_decisive(best.found, PLAUSIBLE):
            return native
    steps = np.geomspace(native, last, math.ceil(abs(math.log2(last / native)) - 1e-6) + 1).tolist()
    between = dict.fromkeys(steps, BETWEEN) | likely
    beyond = {scale: BEYOND for scale in (min(steps) / 2, max(steps) * 2) if least <= scale <= most}
    best = probe.best(beyond | between)
    if best.strength < CLEAR and best.scale != native:
        best = probe.best(between, WIDE_SPREAD)
    return _refined(probe, best) if best.strength >= FAINT else None


def _without_sizes(probe: Probe, model: ModelInput, usual: float) -> float:
    """Training may have shrunk its images by any factor, but hardly enlarged them."""
    if model.scale:
        others = [usual * factor for factor in (1 / 8, 1 / 4, 1 / 2, 2)]
    else:
        others = [scale for power in range(7) if (scale := 0.5**power) >= min(usual, 1) / 2]
    odds = {scale: BEYOND for scale in others if not 1 / ALIKE < scale / usual < ALIKE} | {usual: 1.0}
    best = probe.best(odds)
    if best.strength < CLEAR and not model.scale:
        best = probe.best(odds, WIDE_SPREAD)
    return usual if best.scale == usual or best.strength < CLEAR / 2 else _refined(probe, best)


def find_scale(model: ModelInput, width: int, height: int, look: Look, whole: Mapping[float, Detections]) -> Scale:
    """The scale at which the network sees the most, with the benefit of the doubt for the likely ones."""
    native, probe = _native_scale(model, width, height), Probe(look, width, height, max(model.size, PROBE_SIDE), whole)
    if not model.image_sides:
        value = _without_sizes(probe, model, native)
        return Scale(value, "" if value == native else f"the model sees it better than at its usual {native:.3g}")
    same_field = native * model.image_sides[1] / max(width, height)
    field, pixels = ("wider", "more") if same_field < native else ("narrower", "fewer")
    kinds = {native: f"a {field} field than training's", same_field: f"a field like training's in {pixels} pixels"}
    if (found := _with_sizes(probe, native, same_field)) is None:
        return Scale(native, f"nothing is clear at any scale, so it is taken as {kinds[native]}")
    kind = kinds.get(found, "another field than training's, at another magnification")
    return Scale(found, f"it looks like {kind}")
