"""COCO-style AP, the 11-point AP of VOC07 and DOTA, and top-k accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from r2mm.data.samples import Sample
from r2mm.evaluation.coco import Columns, precision_table
from r2mm.evaluation.matching import MATCH_IOU, closest_labels
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import UprightBoxes
from r2mm.structures.instances import Instances

_OUT_OF_RANGE = 1e11  # an area that COCO's protocol neither rewards nor punishes
_CURVE_STEP = 2  # of COCO's 101 recalls


def detections_to_score(samples: Sequence[Sample]) -> int:
    """Per image: COCO's 100, or more for dense data."""
    return 100 * max(math.ceil(1.5 * max(map(len, samples), default=0) / 100), 1)


def detections_to_keep(samples: Sequence[Sample], configured: int) -> int:
    """Per image. mmdet's usual 100 and our 300 grow for dense data; any other limit was chosen, and stays."""
    return max(configured, detections_to_score(samples)) if configured in (100, 300) else configured


def _columns(items: Sequence[Instances], **further: Sequence[np.ndarray]) -> Columns:
    boxes = np.concatenate([item.boxes for item in items]).astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    columns = {name: np.concatenate(parts) for name, parts in further.items()}
    if any(item.shapes.KIND == "oriented" for item in items):
        columns["obb"] = np.concatenate(
            [item.shapes.values for item in items if len(item)] or [np.empty((0, 5), np.float32)]
        )
    return columns | {
        "image": np.arange(1, len(items) + 1).repeat([len(item) for item in items]),
        "category": np.concatenate([item.labels for item in items]) + 1,
        "bbox": boxes.round(3),  # back from float32 to the file's decimals, which decide an IoU on a threshold
    }


def _mean(precision: np.ndarray) -> float | None:
    known = precision[precision > -1]
    return float(known.mean()) if known.size else None


def coco_scores(samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """AP from 0 to 1; ``None`` where there is no box to find. Difficult boxes count neither way."""
    areas = [np.where(sample.difficult, _OUT_OF_RANGE, sample.areas.astype(float)) for sample in samples]
    truth = _columns(samples, area=areas, crowd=[sample.crowd for sample in samples])
    results = _columns(found, score=[one.scores for one in found])
    sizes, scored = [(sample.width, sample.height) for sample in samples], detections_to_score(samples)
    precision = precision_table(sizes, len(classes), truth, results, scored)
    every_size = precision[..., 0]
    curves = every_size[0, ::_CURVE_STEP].T.round(3).tolist()
    return {
        "AP": _mean(every_size) or 0.0,
        "AP50": _mean(every_size[0]) or 0.0,
        "AP75": _mean(every_size[5]) or 0.0,
        **{f"AP_{size}": _mean(precision[..., i]) for i, size in enumerate(("small", "medium", "large"), 1)},
        "AP_per_class": {name: _mean(every_size[..., i]) for i, name in enumerate(classes)},
        "AP50_per_class": {name: _mean(every_size[0, :, i]) for i, name in enumerate(classes)},
        "precision_curves": {name: one if one[0] > -1 else None for name, one in zip(classes, curves, strict=True)},
        "detections_scored": scored,
    }


def _inclusive(objects: Instances) -> Instances:
    """VOC and DOTA count an upright box's last row and column of pixels too."""
    if objects.shapes.KIND != "upright":
        return objects
    return Instances(UprightBoxes(objects.boxes + np.array([0, 0, 1, 1])), objects.labels)


def _voc_outcomes(sample: Sample, found: Detections, strict: bool) -> np.ndarray:
    """Per detection: 1 for a hit, 0 for a false one, -1 on a difficult box."""
    outcomes = np.zeros(len(found), int)
    if len(sample) and len(found):
        targets, overlaps = closest_labels(_inclusive(sample), _inclusive(found))
        best_first = np.argsort(-found.scores, kind="stable")
        matched = best_first[(overlaps > MATCH_IOU if strict else targets >= 0)[best_first]]
        outcomes[matched[np.unique(targets[matched], return_index=True)[1]]] = 1
        outcomes[matched[sample.difficult[targets[matched]]]] = -1
    return outcomes


def voc07_score(samples: Sequence[Sample], found: Sequence[Detections], strict: bool = False) -> float:
    """Mean AP over 11 recall points, at an IoU of 0.5 or more. DOTA is ``strict``: it needs more than 0.5."""
    outcomes = np.concatenate([_voc_outcomes(*pair, strict) for pair in zip(samples, found, strict=True)])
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
    samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str], layout: str
) -> dict[str, Any]:
    """COCO's figures, and on VOC or DOTA data that benchmark's own. Oriented boxes get DOTA's on either."""
    scores = coco_scores(samples, found, classes)
    if layout in ("voc", "dota"):
        is_dota = layout == "dota" or any(one.shapes.KIND == "oriented" for one in found)
        scores["AP50_DOTA" if is_dota else "AP50_VOC07"] = voc07_score(samples, found, strict=is_dota)
    return scores


def top_k_scores(ranked: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Accuracy from 0 to 1, given each image's classes, best first."""
    return {f"top{k}": float((ranked[:, :k] == labels[:, None]).any(1).mean()) for k in (1, 5)}
