"""Make one set of objects from those that overlapping tiles found."""

from dataclasses import replace

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.structures.instances import joined

_EDGE = 2  # network pixels within which a box counts as cut by its tile


def _same_objects(a: Detections, b: Detections, shared: np.ndarray, by_class: bool) -> np.ndarray:
    """Pairs of indices whose boxes agree best with each other inside the area that both tiles see."""
    in_a, in_b = (
        np.flatnonzero(((found.boxes[:, 2:] > shared[:2]) & (found.boxes[:, :2] < shared[2:])).all(1))
        for found in (a, b)
    )
    if not len(in_a) or not len(in_b):
        return np.empty((0, 2), int)
    iou = a.shapes[in_a].clipped(shared).iou(b.shapes[in_b].clipped(shared))
    if by_class:
        iou *= a.labels[in_a, None] == b.labels[in_b]
    # Confident boxes pair first, or a faint near-copy would leave the real pair as a duplicate.
    merit = (iou > 0.5) * iou * np.minimum(a.scores[in_a, None], b.scores[in_b])
    rows, columns = np.arange(len(in_a)), merit.argmax(1)
    mutual = (merit.argmax(0)[columns] == rows) & (merit.max(1) > 0)
    return np.stack([in_a[mutual], in_b[columns[mutual]]], 1)


def _objects(tiles: list[Detections], windows: np.ndarray, by_class: bool) -> np.ndarray:
    """For each box of all the tiles, the number of the object that it shows."""
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *map(len, tiles)])
    links = [np.empty((0, 2), int)]
    for i, window in enumerate(windows):
        shared = np.hstack([np.maximum(window[:2], windows[:i, :2]), np.minimum(window[2:], windows[:i, 2:])])
        for j in np.flatnonzero((shared[:, 2:] > shared[:, :2]).all(1)):
            links.append(_same_objects(tiles[i], tiles[j], shared[j], by_class) + starts[[i, j]])
    pairs = np.concatenate(links)
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(starts[-1],) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def merge_tiles(
    tiles: list[Detections], windows: np.ndarray, overlap: float, scale: float, by_class: bool
) -> Detections:
    """Each object once: its best whole box or, if no tile saw all of it, the box around its pieces.

    ``tiles`` are in the image's pixels, like ``windows`` and ``overlap``. Unless ``by_class``, tiles may disagree
    on an object's class.
    """
    found = joined(tiles)
    if len(tiles) == 1 or not len(found):
        return found
    objects, boxes = _objects(tiles, windows, by_class), found.boxes
    own = windows.repeat(list(map(len, tiles)), 0)
    inner_edge = own != [0, 0, *windows[:, 2:].max(0)]
    cut_sides = inner_edge & ((boxes - own) * [1, 1, -1, -1] < _EDGE / scale)
    cut = cut_sides.any(1)
    # A piece that lies within the overlap was seen, with more around it, by the next tile.
    redundant = (cut_sides & (np.tile(boxes[:, 2:] - boxes[:, :2], 2) < overlap - 2 * _EDGE / scale)).any(1)

    order, pieces = np.lexsort((-found.scores, redundant, cut, objects)), np.bincount(objects)
    firsts = pieces.cumsum() - pieces
    best, corners = order[firsts], found.corners[order]
    in_pieces = np.flatnonzero(cut[best] & (pieces > 1))
    values = found.shapes.values[best]
    outlines = [corners[firsts[i] : firsts[i] + pieces[i]].reshape(-1, 2) for i in in_pieces]
    values[in_pieces] = found.shapes.around(outlines).values
    merged = replace(found[best], shapes=type(found.shapes)(values))[~redundant[best] | (pieces > 1)]
    return merged[np.argsort(-merged.scores, kind="stable")]
