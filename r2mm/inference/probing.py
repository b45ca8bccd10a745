"""Let the network say at which scale it sees an image best, from a few windows at each."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from r2mm.data.windows import windows_around
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import Boxes
from r2mm.structures.instances import joined

Look = Callable[[float, np.ndarray], Iterable[Detections]]  # what each xyxy window shows at a scale
LEAST_SCORE = 0.05  # of what a look must report
CLEAR = 1.0  # a ``strength``, as of two objects that score 0.85
DECISIVE = 0.58  # on BCCD, models reach 0.63 to 0.66 at their own scale, and 0.34 to 0.5 at half or twice that
FOLLOWED = 2  # objects of the best scale so far, at which the next one takes a look too


def _sureness(found: Detections, doubt: float) -> float:
    """The mean score, weighed by itself. ``doubt`` lowers that of a few objects."""
    return float(np.square(found.scores).sum() / (found.scores.sum() + doubt))


def is_decisive(found: Detections, least: float = DECISIVE) -> bool:
    """Whether the scores are mostly high or nothing. At a wrong scale, many are middling."""
    return _sureness(found, 0.5) > least


def _evidence(found: Detections) -> np.ndarray:
    """Each object's. Weighed by size, neither the parts of an object nor one blob for a crowd outweigh the truth."""
    return found.scores.astype(float) ** 4 * np.sqrt(found.shapes.areas)


@dataclass
class Sight:
    """What each of the ``windows`` showed at a scale."""

    scale: float
    windows: np.ndarray
    shown: list[Detections]

    @property
    def found(self) -> Detections:
        return joined(self.shown)

    @property
    def strength(self) -> float:
        return float((self.found.scores.astype(float) ** 4).sum())

    @property
    def sureness(self) -> float:
        return _sureness(self.found, 0.1)

    def evidence_in(self, windows: np.ndarray) -> float:
        """Its own windows may overlap, so the best one speaks for each of these."""
        return sum(max(_evidence(one) @ one.shapes.share_inside(window) for one in self.shown) for window in windows)


class Probe:
    """Windows have a ``side`` in the network's pixels. Their places turn with the image, so the answer stays.

    ``whole`` is what the whole image has already shown, by scale.
    """

    def __init__(self, look: Look, width: int, height: int, side: int, whole: Mapping[float, Detections]) -> None:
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
            # Far from its scale a network takes parts for objects, with middling scores. Nearer, that is only noise.
            power = 4 if scale > 1.5 * best.scale else 0
            new, old = (one.evidence_in(finer.windows) * one.sureness**power * odds[one.scale] for one in (finer, best))
            if (new, odds[scale]) >= (old, odds[best.scale]):
                best = finer
            elif best.strength >= CLEAR and scale > 1.9 * best.scale:
                break
        self._follow(best)
        return best

    def _follow(self, sight: Sight) -> None:
        if found := sight.found:
            self._followed = [found.shapes[index] for index in np.argsort(-_evidence(found))[:FOLLOWED]]

    def _sight(self, scale: float, spread: int) -> Sight:
        (width, height), side = self.size.tolist(), math.ceil(self.side / scale)
        if scale in self.whole:
            return Sight(scale, np.array([[0, 0, width, height]]), [self.whole[scale]])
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
