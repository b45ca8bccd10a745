"""The scale at which to see an image: one of another size may be a wider field, or the same one in more pixels."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.inference.probing import CLEAR, Look, Probe, Sight, strength, sureness
from r2mm.structures.inputs import ModelInput
from r2mm.structures.object_sizes import ObjectSizes

ALIKE = 1.2  # sizes within this factor are like those of training, which zooms at least as far
MOST_SHRINKING, MOST_ENLARGING, HALF_STEP = 8, 4, 2**0.5
PROBE_SIDE, WIDE_SPREAD = 256, 6
# The odds of a scale between the two likely ones, and of any other, against those.
BETWEEN, BEYOND = 0.75, 0.5
DECISIVE = 0.58  # a sureness: on BCCD, 0.63 to 0.66 at a model's own scale, and 0.34 to 0.5 at half or twice that
PLAUSIBLE = 0.45  # the sureness that a scale needs, once it has beaten its neighbours
SIZE_ERROR, SIGHT_ERROR = 0.15, 0.4  # in doublings: of the sizes that a network finds, and of the scale that it likes
ODD, LEAST_ODD = 3.5, 0.3  # sizes that are so many deviations off, and so many doublings, call for a search
FAINT = 0.1  # a strength below which nothing was seen
UNSURE = "; the model is unsure, so check its picture, and give --scale if you know it"


class Scale(NamedTuple):
    value: float  # the network's pixels for each of the image's
    reason: str = ""
    is_guess: bool = False  # what the network finds at it must confirm it
    is_clear: bool = True


def _native_scale(model: ModelInput, width: int, height: int) -> float:
    """That of a typical training image."""
    factor = model.image_sides[1] / max(width, height) if model.image_sides else 1
    return model.scale_for(width * factor, height * factor)


def expected_scale(model: ModelInput, width: int, height: int, pixel_size: float | None) -> Scale | None:
    """What the image's header suggests, if anything."""
    usual = model.scale_for(width, height)
    if model.pixel_size and pixel_size:
        value = _native_scale(model, width, height) * pixel_size / model.pixel_size
        if 1 / ALIKE < value / usual < ALIKE:
            return Scale(usual)
        if value / usual > 1e-3 and value < MOST_ENLARGING * max(usual, 1):  # or a file has its units wrong
            return Scale(value, f"its pixels measure {pixel_size:.3g} m, and training's {model.pixel_size:.3g} m")
    if not model.image_sides:
        return Scale(usual, is_guess=True)
    if model.image_sides[0] / ALIKE <= max(width, height) <= model.image_sides[2] * ALIKE:
        return Scale(usual, is_guess=bool(model.object_sizes))
    return None


def confirms(model: ModelInput, least_sureness: float, whole: Sight) -> bool:
    """Whether what the whole image shows at a guessed scale leaves no reason to search."""
    if sureness(whole.found.scores) < (least_sureness if model.image_sides else DECISIVE):
        return False
    if not (sizes := model.object_sizes) or strength(found := whole.whole_objects) < CLEAR / 2:
        return True
    return abs(math.log2(_implied_scale(found, sizes) / whole.scale)) < max(ODD * sizes.spread, LEAST_ODD)


def _implied_scale(found: Detections, sizes: ObjectSizes) -> float:
    return sizes.scale_for(found, found.scores.astype(float) ** 3)


def _refined(probe: Probe, best: Sight) -> float:
    """Steps of 2 can miss the best scale by enough to lose objects."""
    if best.strength < CLEAR:
        return best.scale
    return probe.best({best.scale / HALF_STEP: BETWEEN, best.scale: 1, best.scale * HALF_STEP: BETWEEN}).scale


def _measured(probe: Probe, best: Sight, sizes: ObjectSizes, likely: Iterable[float]) -> float:
    """Move to the scale that gives the objects training's sizes, as far as those were alike from image to image."""
    precisions = np.array([math.hypot(sizes.spread, SIZE_ERROR), SIGHT_ERROR]) ** -2
    for is_last in (False, True):
        implied = _implied_scale(best.whole_objects or best.found, sizes)
        octaves = np.average(np.log2([implied, best.scale]), weights=precisions)
        nearest = min(likely, key=lambda scale: abs(math.log2(scale) - octaves))
        is_likely = abs(math.log2(nearest) - octaves) < 2 * precisions.sum() ** -0.5
        scale = nearest if is_likely else float(f"{2**octaves:.2g}")
        # From far off, a network finds those of the objects that happen to suit that scale.
        if is_last or 1 / ALIKE < scale / best.scale < ALIKE or (nearer := probe.best({scale: 1})).strength < CLEAR:
            break
        best = nearer
    return scale


def _best_sight(probe: Probe, native: float, same_field: float, likely: dict[float, float]) -> tuple[Sight, bool]:
    """And whether it has already beaten the scales next to it."""
    least, most = native / MOST_SHRINKING, native * MOST_ENLARGING
    last = float(np.clip(same_field, least, most))
    if same_field < native:  # most large images are wider fields, which a few scales are enough to show
        nearby = {scale: BETWEEN for scale in (native / 2, native / HALF_STEP) if scale > ALIKE * same_field}
        best = probe.best(nearby | likely | {2 * native: BEYOND})
        if best.scale == native and sureness(best.found.scores) > PLAUSIBLE:
            return best, True
    steps = np.geomspace(native, last, math.ceil(abs(math.log2(last / native)) - 1e-6) + 1).tolist()
    between = dict.fromkeys(steps, BETWEEN) | likely
    beyond = {scale: BEYOND for scale in (min(steps) / 2, max(steps) * 2) if least <= scale <= most}
    best = probe.best(beyond | between)
    return probe.best(between, WIDE_SPREAD) if best.strength < CLEAR and best.scale != native else best, False


def _is_clear(best: Sight, least_sureness: float) -> bool:
    """Dark or noisy images can be strong by many middling scores."""
    return best.strength >= CLEAR and not best.is_disputed and sureness(best.found.scores) >= least_sureness


def _judged(value: float, reason: str, is_clear: bool) -> Scale:
    return Scale(value, reason if is_clear else reason + UNSURE, is_clear=is_clear)


def _for_another_size(
    probe: Probe, native: float, same_field: float, sizes: ObjectSizes | None, least_sureness: float
) -> Scale:
    """Two scales are likely."""
    field, pixels = ("wider", "more") if same_field < native else ("narrower", "fewer")
    kinds = {native: f"a {field} field than training's"}
    if native / MOST_SHRINKING <= same_field <= native * MOST_ENLARGING:
        kinds[same_field] = f"a field like training's in {pixels} pixels"
    best, is_settled = _best_sight(probe, native, same_field, dict.fromkeys(kinds, 1.0))
    if best.strength < FAINT:
        return Scale(native, f"nothing is clear at any scale, so it is taken as {kinds[native]}", is_clear=False)
    value = _measured(probe, best, sizes, kinds) if sizes else best.scale if is_settled else _refined(probe, best)
    kind = kinds.get(value, "another field than training's, at another magnification")
    return _judged(value, f"it looks like {kind}", _is_clear(best, least_sureness))


def _for_another_magnification(probe: Probe, usual: float, sizes: ObjectSizes, least_sureness: float) -> Scale:
    """The usual scale stays unless another is clearly better."""
    best = probe.best({usual * factor: BEYOND for factor in (1 / 4, 1 / 2, 2, 4)} | {usual: 1.0})
    if best.strength < FAINT:
        return Scale(usual, "nothing is clear at any scale, so training's stays", is_clear=False)
    is_better = best.strength >= CLEAR / 2 and sureness(best.found.scores, 0.1) >= least_sureness
    if not is_better or (value := _measured(probe, best, sizes, [usual])) == usual:
        return _judged(usual, "it is unlike training's images, and no other scale shows it better", is_clear=False)
    change = f"{usual / value:.2g} times larger" if value < usual else f"{value / usual:.2g} times smaller"
    return _judged(value, f"its objects look {change} than training's", _is_clear(best, least_sureness))


def _without_image_sides(probe: Probe, model: ModelInput, usual: float) -> float:
    """Training may have shrunk its images by any factor, but hardly enlarged them."""
    if model.scale:
        others = [usual * factor for factor in (1 / 8, 1 / 4, 1 / 2, 2)]
    else:
        others = [scale for power in range(7) if (scale := 0.5**power) >= min(usual, 1) / 2]
    odds = {scale: BEYOND for scale in others if not 1 / ALIKE < scale / usual < ALIKE} | {usual: 1.0}
    best = probe.best(odds)
    if best.strength < CLEAR and not model.scale:
        best = probe.best(odds, WIDE_SPREAD)
    return usual if best.scale == usual or best.strength < CLEAR else _refined(probe, best)


def find_scale(
    model: ModelInput, least_sureness: float, width: int, height: int, look: Look, doubted: Sight | None
) -> Scale:
    """The scale at which the network sees the most, with the benefit of the doubt for the likely ones.

    ``doubted`` is what the whole image showed at a guess that it did not confirm.
    """
    native = _native_scale(model, width, height)
    probe = Probe(look, width, height, max(model.size, PROBE_SIDE), doubted)
    if not model.image_sides:
        value = _without_image_sides(probe, model, native)
        if value == native:
            return Scale(value, is_clear=False)
        return Scale(value, f"the model sees it better than at its usual {native:.3g}")
    if doubted and model.object_sizes:
        return _for_another_magnification(probe, doubted.scale, model.object_sizes, least_sureness)
    same_field = native * model.image_sides[1] / max(width, height)
    return _for_another_size(probe, native, same_field, model.object_sizes, least_sureness)
