"""``Classifier``: each image's class probabilities."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from r2mm.data.images import View
from r2mm.data.resizing import center_crop
from r2mm.errors import UserError
from r2mm.inference.predictors import Plane, Predictor, Source


@dataclass(frozen=True)
class Classification:
    """All classes, best first. ``labels`` index the model's ``classes``."""

    labels: np.ndarray
    scores: np.ndarray
    plane: Plane = field(default_factory=dict)


class Classifier(Predictor[Classification]):
    """See ``Predictor`` for the arguments."""

    TASK = "classify"

    def stream(self, sources: Iterable[Source]) -> Iterator[Classification | UserError]:
        return self._stream(sources, self._predict)

    def _prepare(self, view: View, plane: Plane) -> tuple[np.ndarray, Plane]:
        return center_crop(view.read(), self.card.input.size, self.card.input.crop, self.card.exact), plane

    def _predict(self, prepared: list) -> list[Classification]:
        if not prepared:
            return []
        pixels, planes = zip(*prepared, strict=True)
        scores, labels = self.run(np.stack(pixels)).float().softmax(1).cpu().sort(1, descending=True)
        return [Classification(*one) for one in zip(labels.numpy(), scores.numpy(), planes, strict=True)]
