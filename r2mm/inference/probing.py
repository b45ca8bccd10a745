"""Let the network say at which scale it sees an image best, from a few windows at each."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from r2mm.data.windows import windows_around
from r2mm.inference.detections import Detections
from r2mm.inference.tiles import EDGE, cut_sides
from r2mm.structures.boxes import Boxes
from r2mm.structures.instances import joined
from r2mm.structures.thresholds import Thresholds

Look = Callable[[float, np.ndarray], Iterable[Detections]]  # what each xyxy window shows at a scale
CLEAR = 1.0  # a ``strength``, as of two objects that score 0.85
# Two scales whose weights are within CLOSE, and whose strength is under AMPLE, get a wider look.
CLOSE, AMPLE, SECOND_SPREAD = 4, 5, 4
FAR, DISPUTED = 1.5, 2.5  # ratios: of two scales, and of their weights
FOLLOWED = 2  # objects of the best scale so far, at which the next one takes a look too


def look_thresholds(classes: int) -> Thresholds:
    """Of what a look reports."""
    return Thresholds((0.05,) * classes, 0.5)


def strength(found: Detections) -> float:
    return float((found.scores.astype(float) ** 4).sum())


def sureness(scores: np.ndarray, doubt: float = 0.5) -> float:
    """The mean score, weighed by itself. At a wrong scale many are middling. ``doubt`` lowers that of a few objects."""
    return float(np.square(scores).sum() / (scores.sum() + doubt))


def _evidence(found: Detections) -> np.ndarray:
    """Each object's. Weighed by size, neither the parts of an object nor one blob for a crowd outweigh the truth."""
    return found.scores.astype(float) ** 4 * np.sqrt(found.shapes.areas)


@dataclass
class Sight:
    """What each of the ``windows`` showed at a scale. It ``is_disputed`` if one far from it did nearly as well."""

    scale: float
    windows: np.ndarray
    shown: list[Detections]
    is_disputed: bool = False

    @property
    def found(self) -> Detections:
        return joined(self.shown)

    @property
    def whole_objects(self) -> Detections:
        """Those that their window does not cut."""
        pairs = zip(self.shown, self.windows, strict=True)
        return joined([one[cut_sides(one.boxes, window, EDGE / self.scale).sum(1) == 0] for one, window in pairs])

    @property
    def strength(self) -> float:
        return strength(self.found)

    def evidence_in(self, windows: np.ndarray) -> float:
        """Its own windows may overlap, so the best one speaks for each of these."""
        return sum(max(_evidence(one) @ one.shapes.share_inside(window) for one in self.shown) for window in windows)


def _weights(finer: Sight, coarser: Sight, odds: Mapping[float, float]) -> list[float]:
    """Of both, on the finer one's ground."""
    # Far from its scale a network takes parts for objects, with middling scores. Nearer, that is only noise.
    power = 2 if finer.scale > FAR * coarser.scale else 0
    return [
        one.evidence_in(finer.windows) * sureness(one.found.scores, 0.1) ** power * odds[one.scale]
        for one in (finer, coarser)
    ]


class Probe:
    """Windows have a ``side`` in the network's pixels. Their places turn with the image, so the answer stays.

    ``whole`` is what the whole image has already shown at one scale.
    """

    def __init__(self, look: Look, width: int, height: int, side: int, whole: Sight | None) -> None:
        self.look, self.size, self.side, self.whole = look, np.array([width, height]), side, whole
        self._seen: dict[tuple, Detections] = {}
        self._followed: list[Boxes] = []

    def best(self, odds: Mapping[float, float], spread: int = 2) -> Sight:
        """The best of these scales, its evidence weighed by its odds. Each has ``spread``² windows or more.

        From coarse to fine, each scale meets the best so far on the same ground, which includes that one's best
        objects. So it does not matter that a coarse scale sees more of the image, or that most of it is empty.
        """
        scales = sorted(odds)
        best = self._sight(scales[0], spread)
        for scale in scales[1:]:
            self._follow(best)
            finer = self._sight(scale, spread)
            new, old = _weights(finer, best, odds)
            is_close = max(new, old) < CLOSE * min(new, old) and min(best.strength, finer.strength) < AMPLE
            if is_close and spread < SECOND_SPREAD:
                best, finer = (self._sight(one.scale, SECOND_SPREAD) for one in (best, finer))
                new, old = _weights(finer, best, odds)
            is_disputed = scale > FAR * best.scale and max(new, old) < DISPUTED * min(new, old)
            if (new, odds[scale]) >= (old, odds[best.scale]):
                best = replace(finer, is_disputed=is_disputed)
                continue
            best = replace(best, is_disputed=best.is_disputed or is_disputed)
            if best.strength >= CLEAR and scale > 1.9 * best.scale:
                break
        self._follow(best)
        return best

    def _follow(self, sight: Sight) -> None:
        if found := sight.found:
            self._followed = [found.shapes[index] for index in np.argsort(-_evidence(found))[:FOLLOWED]]

    def _sight(self, scale: float, spread: int) -> Sight:
        (width, height), side = self.size.tolist(), math.ceil(self.side / scale)
        if self.whole and scale == self.whole.scale:
            return self.whole
        steps = (np.arange(spread) - (spread - 1) / 2) / spread
        windows = windows_around(np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2) * self.size, width, height, side)
        for shape in self._followed:
            if max(shape.share_inside(window)[0] for window in windows) < 0.9:
                around = windows_around(shape.centers - self.size / 2, width, height, side)
                windows = np.unique(np.vstack([windows, around]), axis=0)
        keys = [(scale, *window) for window in windows.tolist()]
        if new := [key for key in keys if key not in self._seen]:
            self._seen.update(zip(new, self.look(scale, np.array([key[1:] for key in new])), strict=True))
        return Sight(scale, windows, [self._seen[key] for key in keys])
