"""Exact overlaps of turned rectangles, as float64 rows of (cx, cy, w, h, angle).

Each pair is looked at in the frame of one of the two, where that one is upright and centred.
"""

from collections.abc import Iterator

import numpy as np

CORNER_X, CORNER_Y = np.array([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])[..., None]  # clockwise on screen
NEXT_CORNER = [1, 2, 3, 0]
ROWS_AT_ONCE, PAIRS_AT_ONCE = 128, 2048  # so that the arrays stay in the cache
TINY = 1e-30


def corners_of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """x and y, each ``(4, n)``."""
    x, y, width, height, angle = rows.T
    cos, sin = np.cos(angle), np.sin(angle)
    along, across = CORNER_X * width, CORNER_Y * height
    return x + along * cos - across * sin, y + along * sin + across * cos


def bounds_of(rows: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """The upright xyxy box around each, scaled about its centre."""
    cos, sin = np.abs(np.cos(rows[:, 4:])), np.abs(np.sin(rows[:, 4:]))
    halves = (rows[:, 2:4] * cos + rows[:, 3:1:-1] * sin) * (scale / 2)
    return np.hstack([rows[:, :2] - halves, rows[:, :2] + halves])


def seen_from(frames: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each of ``rows`` in the frame of its partner."""
    x, y = rows[:, 0] - frames[:, 0], rows[:, 1] - frames[:, 1]
    cos, sin = np.cos(frames[:, 4]), np.sin(frames[:, 4])
    return np.array([x * cos + y * sin, y * cos - x * sin, rows[:, 2], rows[:, 3], rows[:, 4] - frames[:, 4]]).T


def _clamp(values: np.ndarray, reach: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(values, -reach), reach)


def shared_area(frames: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``(n,)``: the area that each pair has in common.

    An outline whose every point is clamped to the frame encloses just the shared part, so the area is the integral
    of clamp(x) over clamp(y). No vertices are found or sorted, so equal, nested and touching boxes are no special case.
    """
    if len(rows) > PAIRS_AT_ONCE:
        parts = (slice(start, start + PAIRS_AT_ONCE) for start in range(0, len(rows), PAIRS_AT_ONCE))
        return np.concatenate([shared_area(frames[part], rows[part]) for part in parts])
    x, y = corners_of(seen_from(frames, rows))
    right, bottom = frames[:, 2] / 2, frames[:, 3] / 2
    run, rise, start_y = x[NEXT_CORNER] - x, y[NEXT_CORNER] - y, _clamp(y, bottom)
    end_y, slope = start_y[NEXT_CORNER], run / np.where(rise == 0, 1, rise)
    start_x, end_x = x + (start_y - y) * slope, x + (end_y - y) * slope
    low, high = np.minimum(start_x, end_x), np.maximum(start_x, end_x)
    # Of each edge, the lengths in x that lie before, within and beyond the frame.
    first, last = _clamp(low, right), _clamp(high, right)
    before, beyond = (
        np.minimum(high, -right) - np.minimum(low, -right),
        np.maximum(high, right) - np.maximum(low, right),
    )
    within = last - first + TINY
    mean_x = (within * (first + last) / 2 + (beyond - before) * right) / (before + within + beyond)
    areas = (mean_x * (end_y - start_y)).sum(0)
    return np.where(areas > 1e-12 * right * bottom, areas, 0)  # what is left of sums that cancel


def shared_extent(frames: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest (x, y) of each pair's shared part, in the frame. The pairs must overlap."""
    reach = frames.T[2:4, None] / 2
    starts = np.array(corners_of(seen_from(frames, rows)))  # (2, 4, n)
    steps = starts[:, NEXT_CORNER] - starts
    crossings = (np.array([-reach, reach]) - starts) / np.where(steps == 0, TINY, steps)
    enters, leaves = crossings.min(0).max(0).clip(min=0), crossings.max(0).min(0).clip(max=1)
    # The shared part's vertices are the ends of the edges' pieces in the frame, and the frame's corners in the box.
    is_covered = (np.abs(corners_of(seen_from(rows, frames))) <= rows.T[2:4, None] / 2 + 1e-7).all(0)
    own_corners = np.array([CORNER_X, CORNER_Y]) * 2 * reach
    points = np.concatenate([starts + enters * steps, starts + leaves * steps, own_corners], 1)
    is_vertex = np.concatenate([enters <= leaves, enters <= leaves, is_covered])
    return np.where(is_vertex, points, np.inf).min(1).T, np.where(is_vertex, points, -np.inf).max(1).T


def bounds_meet(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``(n, m)``, for xyxy bounds."""
    a, b = a.T[:, :, None], np.ascontiguousarray(b.T)
    return (a[0] <= b[2]) & (a[2] >= b[0]) & (a[1] <= b[3]) & (a[3] >= b[1])


def meeting_pairs(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices of the xyxy bounds that meet, in batches, by a sweep from left to right."""
    order, b = np.argsort(a[:, 0]), np.asfortranarray(b)
    for start in range(0, len(a), ROWS_AT_ONCE):
        rows = order[start : start + ROWS_AT_ONCE]
        some = a[rows]
        near = np.flatnonzero(bounds_meet(np.r_[np.fmin.reduce(some[:, :2]), np.fmax.reduce(some[:, 2:])][None], b))
        i, j = np.divmod(np.flatnonzero(bounds_meet(some, b[near])), len(near))
        yield rows[i], near[j]
