"""One image's detections, and how those of its tiles become one set."""

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.structures.boxes import UprightBoxes

_EDGE = 2  # network pixels within which a box counts as cut by its tile


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU of every box in ``a`` with every box in ``b``."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared, (area_a, area_b) = sides.clip(0).prod(2), ((x[:, 2:] - x[:, :2]).prod(1) for x in (a, b))
    return shared / np.maximum(area_a[:, None] + area_b - shared, 1e-9)


def _same_objects(a: Detections, b: Detections, shared: np.ndarray) -> np.ndarray:
    """Pairs of indices whose boxes agree best with each other inside the area that both tiles see."""
    clipped = [found.boxes.clip(np.tile(shared[:2], 2), np.tile(shared[2:], 2)) for found in (a, b)]
    in_a, in_b = (np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1)) for boxes in clipped)
    if not len(in_a) or not len(in_b):
        return np.empty((0, 2), int)
    iou = overlaps(clipped[0][in_a], clipped[1][in_b]) * (a.labels[in_a, None] == b.labels[in_b])
    # Confident boxes pair first, or a faint near-copy would leave the real pair as a duplicate.
    merit = (iou > 0.5) * iou * np.minimum(a.scores[in_a, None], b.scores[in_b])
    rows, columns = np.arange(len(in_a)), merit.argmax(1)
    mutual = (merit.argmax(0)[columns] == rows) & (merit.max(1) > 0)
    return np.stack([in_a[mutual], in_b[columns[mutual]]], 1)


def merge_tiles(tiles: list[Detections], windows: np.ndarray, overlap: float, scale: float) -> Detections:
    """Each object once: its best whole box or, if no tile saw all of it, the union of its pieces.

    ``tiles`` are in the image's pixels, like ``windows`` and ``overlap``.
    """
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *map(len, tiles)])
    links = [np.empty((0, 2), int)]
    for i, window in enumerate(windows):
        shared = np.hstack([np.maximum(window[:2], windows[:i, :2]), np.minimum(window[2:], windows[:i, 2:])])
        for j in np.flatnonzero((shared[:, 2:] > shared[:, :2]).all(1)):
            links.append(_same_objects(tiles[i], tiles[j], shared[j]) + np.array([starts[i], starts[j]]))
    pairs = np.concatenate(links)
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(starts[-1],) * 2)
    count, objects = csgraph.connected_components(graph, directed=False)

    boxes, scores, labels = (np.concatenate([getattr(t, key) for t in tiles]) for key in ("boxes", "scores", "labels"))
    own = windows.repeat(np.diff(starts), 0)
    inner_edge = own != [0, 0, *windows[:, 2:].max(0)]
    cut_sides = inner_edge & (np.abs(boxes - own) < _EDGE / scale)
    cut = cut_sides.any(1)
    # A piece that lies within the overlap was seen, with more around it, by the next tile.
    redundant = (cut_sides & (np.tile(boxes[:, 2:] - boxes[:, :2], 2) < overlap - 2 * _EDGE / scale)).any(1)

    order = np.lexsort((-scores, redundant, cut, objects))
    best = order[np.searchsorted(objects[order], np.arange(count))]
    union = boxes[best]
    np.minimum.at(union[:, :2], objects, boxes[:, :2])
    np.maximum.at(union[:, 2:], objects, boxes[:, 2:])
    merged = Detections(
        UprightBoxes(np.where(cut[best, None], union, boxes[best])), labels[best], scores[best], tiles[0].classes
    )
    merged = merged[~redundant[best] | (np.bincount(objects, minlength=count)[: len(best)] > 1)]
    return merged[np.argsort(-merged.scores, kind="stable")]
