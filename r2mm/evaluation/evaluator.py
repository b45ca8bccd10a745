"""Score a predictor on a split, through the path that users call, upright or turned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

from r2mm.data.classification import ClassifiedSplit
from r2mm.data.samples import Sample
from r2mm.data.turning import turn_boxes, turn_image, turn_sample
from r2mm.evaluation.scoring import detection_limits, detection_scores, top_k_scores
from r2mm.inference.detections import Detections
from r2mm.inference.predictors import Classifier, Detector, Predictor, Source
from r2mm.models.heads.boxes import nms_settings
from r2mm.structures.boxes import UprightBoxes

ANGLES = (0, 90, 180, 270, 45)
SAME_BOX, SAME_SCORE, COMPARED_FROM = 0.05, 1e-4, 0.25


def _predict(predictor: Predictor, sources: Sequence[Source], degrees: int) -> list:
    """Under torchrun each process takes a share, and all get every result."""
    if degrees:
        sources = [partial(lambda source: turn_image(predictor.read(source), degrees), s) for s in sources]
    if not dist.is_initialized():
        return predictor(sources)
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, predictor(sources[dist.get_rank() :: len(shares)]))
    return [shares[i % len(shares)][i // len(shares)] for i in range(len(sources))]


def count_same(upright: Detections, turned: Detections, quarters: int, width: int, height: int) -> tuple[int, int]:
    """How many confident detections, of either image, the other has too; and how many there are."""
    boxes = turn_boxes(upright.boxes, quarters, width, height)
    moved, same, total = Detections(UprightBoxes(boxes), upright.labels, upright.scores), 0, 0
    for one, other in ((moved, turned), (turned, moved)):
        confident = one[one.scores >= COMPARED_FROM]
        for box, score, label in zip(confident.boxes, confident.scores, confident.labels, strict=True):
            alike = other.boxes[(np.abs(other.scores - score) <= SAME_SCORE) & (other.labels == label)]
            same += bool((np.abs(alike - box).max(1) <= SAME_BOX).any())
        total += len(confident)
    return same, total


def evaluate_detector(detector: Detector, samples: list[Sample], layout: str, rotations: bool) -> dict[str, Any]:
    detector.min_score, _, configured = nms_settings(detector.card.model.get("test_cfg"))
    # Each tile has the limit to itself, and the run has set that from its tiles.
    detector.limit = configured if detector.card.tile_scale else max(configured, detection_limits(samples)[1])
    paths = [sample.path for sample in samples]
    upright = _predict(detector, paths, 0)
    metrics = detection_scores(samples, upright, detector.classes, layout)
    metrics["detections_kept"] = detector.limit
    for degrees in ANGLES if rotations else ():
        found = _predict(detector, paths, degrees) if degrees else upright
        scores = detection_scores([turn_sample(s, degrees) for s in samples], found, detector.classes, layout="")
        entry = metrics.setdefault("rotations", {})[str(degrees)] = {key: scores[key] for key in ("AP", "AP50")}
        if degrees % 90 == 0:
            pairs = zip(upright, found, samples, strict=True)
            same, total = np.sum([count_same(a, b, degrees // 90, s.width, s.height) for a, b, s in pairs], 0)
            entry |= {"same": float(same / total) if total else None, "compared": int(total)}
    return metrics


def evaluate_classifier(classifier: Classifier, split: ClassifiedSplit, rotations: bool) -> dict[str, Any]:
    ranked = {
        degrees: np.stack([result.labels[:5] for result in _predict(classifier, list(split.images), degrees)])
        for degrees in (ANGLES if rotations else (0,))
    }
    metrics: dict[str, Any] = top_k_scores(ranked[0], split.labels)
    for degrees in ANGLES if rotations else ():
        same = float((ranked[degrees][:, 0] == ranked[0][:, 0]).mean())
        metrics.setdefault("rotations", {})[str(degrees)] = top_k_scores(ranked[degrees], split.labels) | {"same": same}
    return metrics
