"""Greedy NMS by polygon IoU. It gives the plain algorithm's result, but measures only the pairs that can matter."""

import numpy as np

from r2mm.structures.boxes.rectangles import bounds_meet, bounds_of, meeting_pairs, shared_area

BOXES_AT_ONCE = 512
FEW_PAIRS = 400  # measuring these costs no more than ruling some out would


class Suppression:
    """For float64 ``rows`` of (cx, cy, w, h, angle), best first."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, iou: float) -> None:
        self.rows, self.labels = rows, labels
        # IoU passes its limit where the shared area passes the sum of the two boxes' allowances.
        self.allowances = rows[:, 2] * rows[:, 3] * (iou / (1 + iou))
        # No more than its allowance of a box lies beyond any side of its core, so two whose cores are apart both stay.
        self.core_scale = (1 - iou) / (1 + iou)
        self.cores = bounds_of(rows, self.core_scale).astype(np.float32)
        self.outline = np.array([*rows.T[:4], np.cos(rows[:, 4]), np.sin(rows[:, 4])], np.float32)

    def kept(self, boxes: np.ndarray) -> np.ndarray:
        """Those of the rising indices ``boxes`` that stay."""
        if len(boxes) <= BOXES_AT_ONCE:
            return self._kept_of_few(boxes)
        better, worse = self.kept(boxes[: len(boxes) // 2]), boxes[len(boxes) // 2 :]
        stays = np.ones(len(worse), bool)
        for i, j in meeting_pairs(self.cores[better], self.cores[worse]):
            is_open = stays[j]
            i, j = i[is_open], j[is_open]
            stays[j[self._overlapping(better[i], worse[j])]] = False
        return np.concatenate([better, self.kept(worse[stays])])

    def _kept_of_few(self, boxes: np.ndarray) -> np.ndarray:
        cores, stays = self.cores[boxes], np.ones(len(boxes), bool)
        meet = bounds_meet(cores, cores) & ~np.tri(len(boxes), dtype=bool)
        # A box that meets no better one stays, and most others fall to such a box: their own pairs need no measuring.
        leaders = np.flatnonzero(~meet.any(0))
        i, j = np.divmod(np.flatnonzero(meet[leaders]), len(boxes))
        stays[j[self._overlapping(boxes[leaders[i]], boxes[j])]] = False
        meet[leaders] = False
        i, j = np.divmod(np.flatnonzero(meet & stays & stays[:, None]), len(boxes))
        found = self._overlapping(boxes[i], boxes[j])
        for better, worse in zip(i[found].tolist(), j[found].tolist(), strict=True):
            if stays[better]:
                stays[worse] = False
        return boxes[stays]

    def _overlapping(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The positions of the pairs that have one label and overlap by more than the limit."""
        pairs = np.flatnonzero(self.labels[a] == self.labels[b])
        if len(pairs) > FEW_PAIRS:
            pairs = pairs[self._may_overlap(a[pairs], b[pairs])]
        if not len(pairs):
            return pairs
        a, b = a[pairs], b[pairs]
        return pairs[shared_area(self.rows[a], self.rows[b]) > self.allowances[a] + self.allowances[b]]

    def _may_overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Cheap upper bounds, with room for float32's rounding."""
        (ax, ay, aw, ah, a_cos, a_sin), (bx, by, bw, bh, b_cos, b_sin) = (self.outline.take(i, 1) for i in (a, b))
        cos, sin = np.abs(a_cos * b_cos + a_sin * b_sin), np.abs(a_cos * b_sin - a_sin * b_cos)
        needed = (self.allowances[a] + self.allowances[b]).astype(np.float32) * 0.999
        # The shared part lies in each box, and in the parallelogram where their two strips cross.
        may = (np.minimum(aw * ah, bw * bh) >= needed) & (ah * bh >= needed * (sin - 1e-6))
        x, y, scale = bx - ax, by - ay, self.core_scale / 2 + 1e-3
        may &= np.abs(y * a_cos - x * a_sin) <= (ah + bw * sin + bh * cos) * scale
        return may & (np.abs(y * b_cos - x * b_sin) <= (bh + aw * sin + ah * cos) * scale)
