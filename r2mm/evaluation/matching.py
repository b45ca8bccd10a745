"""Which detection belongs to which label, for any kind of box."""

from dataclasses import dataclass

import numpy as np

from r2mm.data.samples import Sample
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import Boxes
from r2mm.structures.instances import Instances

MATCH_IOU = 0.5
_PAIRS_AT_ONCE = 2**18


def close_pairs(first: Boxes, second: Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices into each, and the IoU, of all pairs that reach ``MATCH_IOU``: by ``first``, then the closest first."""
    if len(first) * len(second) <= _PAIRS_AT_ONCE:
        table = first.iou(second)
        rows, columns = np.nonzero(table >= MATCH_IOU)
        overlaps = table[rows, columns]
    else:  # a whole scene's table would not fit in memory, so go through it in strips
        order, own, others = np.argsort(first.centers[:, 0]), first.bounds, second.bounds
        parts = []
        for strip in np.array_split(order, -(-len(order) // 128)):
            near = np.flatnonzero((others[:, 2] > own[strip, 0].min()) & (others[:, 0] < own[strip, 2].max()))
            table = first[strip].iou(second[near])
            rows, columns = np.nonzero(table >= MATCH_IOU)
            parts.append((strip[rows], near[columns], table[rows, columns]))
        rows, columns, overlaps = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((columns, -overlaps, rows))
    return rows[order], columns[order], overlaps[order]


def closest_labels(truth: Instances, found: Instances) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, the label of its class that it overlaps most (-1 under ``MATCH_IOU``), and that IoU."""
    rows, columns, overlaps = close_pairs(found.shapes, truth.shapes)
    alike = np.flatnonzero(found.labels[rows] == truth.labels[columns])
    best = alike[np.unique(rows[alike], return_index=True)[1]]
    targets, closest = np.full(len(found), -1), np.zeros(len(found))
    targets[rows[best]], closest[rows[best]] = columns[best], overlaps[best]
    return targets, closest


def excused(sample: Sample, found: Instances) -> np.ndarray:
    """Which detections lie on a difficult box of their class, or mostly inside a crowd of it."""
    result = np.zeros(len(found), bool)
    if sample.difficult.any():
        result |= closest_labels(sample[sample.difficult], found)[0] >= 0
    if sample.crowd.any():
        crowds = sample[sample.crowd]
        inside = found.shapes.shared_areas(crowds.shapes) >= MATCH_IOU * found.shapes.areas[:, None]
        result |= (inside & (found.labels[:, None] == crowds.labels)).any(1)
    return result


@dataclass(frozen=True)
class Matching:
    """One image's labels and detections, without crowds, difficult boxes and what was found on those.

    Attributes:
        partners: For each detection, the index of its label, which may be of another class; or -1.
    """

    truth: Sample
    found: Detections
    partners: np.ndarray

    @property
    def expected(self) -> np.ndarray:
        """For each detection, its label's class, or -1."""
        return np.append(self.truth.labels, -1)[self.partners]

    @property
    def missed(self) -> np.ndarray:
        """Which labels have no detection, of any class."""
        return np.bincount(self.partners + 1, minlength=len(self.truth) + 1)[1:] == 0


def match(sample: Sample, found: Detections) -> Matching:
    """As in COCO, the best detection takes the closest free label of its class. Then the rest pair across classes."""
    truth, found = sample.counted, found[np.argsort(-found.scores, kind="stable")]
    rows, columns, _ = close_pairs(found.shapes, truth.shapes)
    alike = found.labels[rows] == truth.labels[columns]
    partners, taken = [-1] * len(found), set()

    def pair(allowed: np.ndarray) -> None:
        for row, column in zip(rows[allowed].tolist(), columns[allowed].tolist(), strict=True):
            if partners[row] < 0 and column not in taken:
                partners[row] = column
                taken.add(column)

    pair(alike)
    counts = ~excused(sample, found) | (np.array(partners) >= 0)
    pair(~alike & counts[rows])
    return Matching(truth, found[counts], np.array(partners, int)[counts])
