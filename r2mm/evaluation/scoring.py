"""COCO-style AP, VOC07's AP, and top-k accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

from r2mm.data.samples import Sample
from r2mm.inference.detections import Detections
from r2mm.inference.tiles import overlaps

_OUT_OF_RANGE = 1e11  # an area that COCO's protocol neither rewards nor punishes


def detection_limits(samples: Sequence[Sample]) -> tuple[int, int]:
    """How many detections per image to score and to keep: COCO's 100 and 300, or more for dense data."""
    scored = 100 * max(math.ceil(1.5 * max((len(sample.boxes) for sample in samples), default=0) / 100), 1)
    return scored, max(scored, 300)


def _columns(items: Sequence[Sample] | Sequence[Detections]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    boxes = np.concatenate([item.boxes for item in items]).astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    images = np.arange(len(items)).repeat([len(item.boxes) for item in items])
    return images + 1, np.concatenate([item.labels for item in items]) + 1, boxes.round(3)


def _mean(precision: np.ndarray) -> float | None:
    known = precision[precision > -1]
    return float(known.mean()) if known.size else None


def coco_scores(samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """AP from 0 to 1; ``None`` where there is no box to find. Difficult boxes count neither way."""
    images, labels, boxes = _columns(samples)
    truth = COCO.from_arrays(
        [dict(id=i, width=sample.width, height=sample.height) for i, sample in enumerate(samples, 1)],
        [dict(id=i, name=str(i)) for i in range(1, len(classes) + 1)],
        images,
        labels,
        boxes.round(3),  # back from float32 to the file's decimals, which decide an IoU on a threshold
        area=np.concatenate([np.where(s.difficult, _OUT_OF_RANGE, s.areas.astype(float)) for s in samples]),
        iscrowd=np.concatenate([sample.crowd for sample in samples]).astype(int),
    )
    images, labels, boxes = _columns(found)
    rows = np.column_stack([images, boxes, np.concatenate([one.scores for one in found]), labels])
    evaluation = COCOeval(truth, truth.load_res(rows), "bbox")
    evaluation.params.max_dets = [scored := detection_limits(samples)[0]]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray((evaluation.eval or {})["precision"])[..., 0]  # IoU, recall, class, size
    every_size = precision[..., 0]
    return {
        "AP": _mean(every_size) or 0.0,
        "AP50": _mean(every_size[0]) or 0.0,
        "AP75": _mean(every_size[5]) or 0.0,
        **{f"AP_{size}": _mean(precision[..., i]) for i, size in enumerate(("small", "medium", "large"), 1)},
        "AP_per_class": {name: _mean(every_size[..., i]) for i, name in enumerate(classes)},
        "AP50_per_class": {name: _mean(every_size[0, :, i]) for i, name in enumerate(classes)},
        "detections_scored": scored,
    }


def _voc_outcomes(sample: Sample, found: Detections) -> np.ndarray:
    """Per detection: 1 for a hit, 0 for a false one, -1 on a difficult box."""
    outcomes = np.zeros(len(found), int)
    if len(sample.boxes) and len(found):
        inclusive = np.array([0, 0, 1, 1])
        iou = overlaps(found.boxes + inclusive, sample.boxes + inclusive) * (found.labels[:, None] == sample.labels)
        best_first = np.argsort(-found.scores, kind="stable")
        matched = best_first[iou.max(1)[best_first] >= 0.5]
        targets = iou.argmax(1)[matched]
        outcomes[matched[np.unique(targets, return_index=True)[1]]] = 1
        outcomes[matched[sample.difficult[targets]]] = -1
    return outcomes


def voc07_score(samples: Sequence[Sample], found: Sequence[Detections]) -> float:
    """Mean AP at IoU 0.5 over 11 recall points, with inclusive pixel coordinates."""
    outcomes = np.concatenate([_voc_outcomes(*pair) for pair in zip(samples, found, strict=True)])
    order = np.argsort(-np.concatenate([one.scores for one in found]), kind="stable")
    outcomes, labels = outcomes[order], np.concatenate([one.labels for one in found])[order]
    wanted = np.concatenate([sample.labels[~sample.difficult] for sample in samples])
    averages = []
    for label, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        hits = outcomes[(labels == label) & (outcomes >= 0)].cumsum()
        precision = hits / np.arange(1, len(hits) + 1)
        averages.append(np.mean([precision[hits / count >= r].max(initial=0) for r in np.arange(0, 1.01, 0.1)]))
    return float(np.mean(averages)) if averages else 0.0


def detection_scores(
    samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str], voc: bool
) -> dict[str, Any]:
    return coco_scores(samples, found, classes) | ({"AP50_VOC07": voc07_score(samples, found)} if voc else {})


def top_k_scores(ranked: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Accuracy from 0 to 1, given each image's classes, best first."""
    return {f"top{k}": float((ranked[:, :k] == labels[:, None]).any(1).mean()) for k in (1, 5)}
