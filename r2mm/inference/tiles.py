"""Make one set of objects from those that overlapping tiles found."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.structures.instances import joined

EDGE = 2  # network pixels within which a box counts as cut by its tile


def cut_sides(boxes: np.ndarray, windows: np.ndarray, edge: float) -> np.ndarray:
    """``(n, 4)``: whether each side of each box lies at that of its window."""
    return (boxes - windows) * [1, 1, -1, -1] < edge


def _same_objects(tiles: Sequence[Detections], windows: np.ndarray, edge: float, by_class: bool) -> np.ndarray:
    """For two tiles, pairs of indices whose boxes agree best with each other inside the area that both see."""
    shared = np.hstack([windows[:, :2].max(0), windows[:, 2:].min(0)])
    inside = [
        np.flatnonzero(((b[:, 2:] > shared[:2]) & (b[:, :2] < shared[2:])).all(1)) for b in (t.boxes for t in tiles)
    ]
    if not all(map(len, inside)):
        return np.empty((0, 2), int)
    a, b = tiles[0][inside[0]], tiles[1][inside[1]]
    cut_a, cut_b = (
        (cut_sides(one.boxes, own, edge) & (own == shared) & (own != other)).any(1)
        for one, own, other in zip((a, b), windows, windows[::-1], strict=True)
    )
    shapes_a, shapes_b = a.shapes.clipped(shared), b.shapes.clipped(shared)
    common, area_a, area_b = shapes_a.shared_areas(shapes_b), shapes_a.areas[:, None] + 1e-9, shapes_b.areas + 1e-9
    iou = common / (area_a + area_b - common)
    # A piece of a slanted object has a much smaller box than the whole has there, and two pieces' boxes barely meet.
    is_piece = (cut_a[:, None] & (common > 0.8 * area_a)) | (cut_b & (common > 0.8 * area_b))
    agree = (iou > 0.5) | is_piece | (cut_a[:, None] & cut_b & (common > 0.2 * np.minimum(area_a, area_b)))
    if by_class:
        agree &= a.labels[:, None] == b.labels
    # Confident boxes pair first, or a faint near-copy would leave the real pair as a duplicate.
    merit = agree * iou * (np.minimum(a.scores[:, None], b.scores) + 0.01 * a.scores[:, None] * b.scores)
    rows, columns = np.arange(len(a)), merit.argmax(1)
    mutual = (merit.argmax(0)[columns] == rows) & (merit.max(1) > 0)
    return np.stack([inside[0][mutual], inside[1][columns[mutual]]], 1)


def _objects(tiles: Sequence[Detections], windows: np.ndarray, edge: float, by_class: bool) -> np.ndarray:
    """For each box of all the tiles, the number of the object that it shows."""
    starts, links = np.cumsum([0, *map(len, tiles)]), [np.empty((0, 2), int)]
    for i, window in enumerate(windows):
        for j in np.flatnonzero(((window[:2] < windows[:i, 2:]) & (windows[:i, :2] < window[2:])).all(1)).tolist():
            links.append(_same_objects((tiles[i], tiles[j]), windows[[i, j]], edge, by_class) + starts[[i, j]])
    pairs, lowest = np.concatenate(links), np.arange(starts[-1])
    while (lowest[pairs[:, 0]] != lowest[pairs[:, 1]]).any():  # importing scipy for this would take longer
        np.minimum.at(lowest, pairs, lowest[pairs[:, ::-1]])
    return np.unique(lowest, return_inverse=True)[1]


def merge_tiles(
    tiles: Sequence[Detections], windows: np.ndarray, overlap: float, scale: float, by_class: bool
) -> Detections:
    """Each object once: its best whole box or, if no tile saw all of it, the box around its pieces.

    ``tiles`` are in the image's pixels, like ``windows`` and ``overlap``. Unless ``by_class``, tiles may disagree
    on an object's class.
    """
    found = joined(tiles)
    if len(tiles) == 1 or not len(found):
        return found
    edge, boxes, own = EDGE / scale, found.boxes, windows.repeat(list(map(len, tiles)), 0)
    objects = _objects(tiles, windows, edge, by_class)
    sides = cut_sides(boxes, own, edge) & (own != [0, 0, *windows[:, 2:].max(0)])
    cut = sides.any(1)
    # A piece that lies within the overlap was seen, with more around it, by the next tile.
    redundant = sides & (np.tile(boxes[:, 2:] - boxes[:, :2], 2) < overlap - 2 * edge)

    order, pieces = np.lexsort((-found.scores, redundant.any(1), cut, objects)), np.bincount(objects)
    firsts = pieces.cumsum() - pieces
    best, corners = order[firsts], found.corners[order]
    in_pieces = np.flatnonzero(cut[best] & (pieces > 1))
    values = found.shapes.values[best]
    # Slivers come last, and are left out: the box of one may have any angle.
    needed = np.bincount(objects, ~redundant.any(1)).astype(int)
    outlines = [corners[firsts[i] : firsts[i] + (needed[i] or pieces[i])].reshape(-1, 2) for i in in_pieces]
    values[in_pieces] = found.shapes.around(outlines).values
    only_slivers = np.logical_and.reduceat(redundant[order], firsts).max(1)
    merged = replace(found[best], shapes=type(found.shapes)(values))[~only_slivers]
    return merged[np.argsort(-merged.scores, kind="stable")]
