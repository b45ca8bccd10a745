"""What a detector gets wrong at its thresholds: by class, in its counts, and by image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from r2mm.data.samples import Sample
from r2mm.evaluation.matching import Matching, match
from r2mm.inference.detections import Detections

WORST_IMAGES = 12


def counts_by_image(matchings: Sequence[Matching], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted counts, each ``(images, classes)``."""
    true = [np.bincount(one.truth.labels, minlength=classes) for one in matchings]
    return np.array(true), np.array([np.bincount(one.found.labels, minlength=classes) for one in matchings])


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _image_errors(index: int, one: Matching) -> dict[str, Any]:
    expected = one.expected
    return {
        "index": index,
        "image": one.truth.path,
        "true": len(one.truth),
        "predicted": len(one.found),
        "missed": int(one.missed.sum()),
        "false": int((expected < 0).sum()),
        "confused": int(((expected >= 0) & (expected != one.found.labels)).sum()),
    }


def _mistakes(image: dict[str, Any]) -> int:
    return image["missed"] + image["false"] + image["confused"]


def error_analysis(samples: Sequence[Sample], counted: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """JSON-ready figures, ``None`` where there is nothing to divide by. docs/evaluation.md explains each key."""
    matchings = [match(sample, found) for sample, found in zip(samples, counted, strict=True)]
    confusion = np.zeros((len(classes) + 1,) * 2, int)  # by label and detection; index -1 is the background
    for one in matchings:
        np.add.at(confusion, (one.expected, one.found.labels), 1)
        np.add.at(confusion, (one.truth.labels[one.missed], -1), 1)
    true, predicted = counts_by_image(matchings, len(classes))
    surplus, hits, wanted, given = predicted - true, confusion.diagonal()[:-1], true.sum(0), predicted.sum(0)
    by_class = {
        "precision": list(map(_ratio, hits, given)),
        "recall": list(map(_ratio, hits, wanted)),
        "F1": list(map(_ratio, 2 * hits, wanted + given)),
        "count_error": np.abs(surplus).mean(0).tolist(),
        "count_bias": surplus.mean(0).tolist(),
        "true": wanted.tolist(),
        "predicted": given.tolist(),
    }
    images = sorted(map(_image_errors, range(len(matchings)), matchings), key=_mistakes, reverse=True)
    present = wanted + given > 0
    return {
        "precision": _ratio(hits.sum(), given.sum()),
        "recall": _ratio(hits.sum(), wanted.sum()),
        "F1": _ratio(2 * hits.sum(), wanted.sum() + given.sum()),
        "count_error": _ratio(np.abs(surplus).mean(0).sum(), present.sum()),
        "count_bias": _ratio(surplus.mean(0).sum(), present.sum()),
        **{f"{key}_per_class": dict(zip(classes, values, strict=True)) for key, values in by_class.items()},
        "confusion": {"classes": list(classes), "matrix": confusion.tolist()},
        "worst_images": [image for image in images[:WORST_IMAGES] if _mistakes(image)],
    }
