"""Oriented boxes against shapely, and against the plain algorithms."""

import numpy as np
import pytest
import shapely

from r2mm.structures import affine
from r2mm.structures.boxes import OrientedBoxes


def random_boxes(count, field=100, seed=0, sides=(2, 60)):
    rng = np.random.default_rng(seed)
    columns = rng.uniform(0, field, (count, 2)), rng.uniform(*sides, (count, 2)), rng.uniform(-7, 7, count)
    return OrientedBoxes(np.column_stack(columns))


def whole_boxes(count, seed=0):
    """Many of these share edges and corners, or are equal."""
    rng = np.random.default_rng(seed)
    columns = rng.integers(0, 6, (count, 2)), rng.integers(1, 4, (count, 2)) * 2, rng.integers(0, 8, count) * np.pi / 4
    return OrientedBoxes(np.column_stack(columns))


def polygons(boxes):
    return np.array(
        [
            shapely.affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), angle, (x, y), True)
            for x, y, w, h, angle in boxes.values.tolist()
        ]
    )


def corner_gap(a, b):
    """The furthest that a corner of ``a`` lies from its box's nearest corner in ``b``."""
    return np.linalg.norm(a[:, :, None].astype(float) - b[:, None], axis=3).min(2).max()


def test_corners_run_clockwise_and_so_does_the_angle():
    boxes = OrientedBoxes([[10, 20, 8, 2, 0], [0, 0, 10, 0, np.arctan2(3, 4)]])
    assert boxes.corners[0].tolist() == [[6, 19], [14, 19], [14, 21], [6, 21]]
    assert boxes.corners[1, 1] == pytest.approx([4, 3])
    assert boxes.bounds == pytest.approx(np.array([[6, 19, 14, 21], [-4, -3, 4, 3]]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sides", [(58, 39), (40, 40)])
@pytest.mark.parametrize("degrees", [0, 45, 65, 90, -90, 135])
def test_a_box_written_four_ways_is_one_box(degrees, sides, dtype):
    ways = [[552, 589, *sides[:: (-1) ** turns], np.radians(degrees + 90 * turns)] for turns in range(4)]
    boxes = OrientedBoxes(np.array(ways, dtype))
    assert np.ptp(boxes.values, axis=0).max() < 1e-6
    assert all(-np.pi / 2 <= angle < np.pi / 2 for angle in boxes.angles.tolist())
    assert np.array_equal(boxes[:].values, boxes.values)
    assert boxes.iou(boxes) == pytest.approx(np.ones((4, 4)), abs=1e-5)
    assert boxes.nms(np.array([0.1, 0.4, 0.3, 0.2]), np.zeros(4, int), 0.99).tolist() == [1]


@pytest.mark.parametrize("make", [random_boxes, whole_boxes])
def test_iou_equals_shapelys(make):
    a, b = make(150, seed=1), make(40, seed=2)
    ours, theirs = polygons(a)[:, None], polygons(b)
    shared = shapely.area(shapely.intersection(ours, theirs, grid_size=1e-9))
    expected = shared / (shapely.area(ours) + shapely.area(theirs) - shared)
    assert (expected > 0).mean() > 0.2
    assert np.abs(a.iou(b) - expected).max() < 1e-6


@pytest.mark.parametrize("degrees", [0, 30, 45, 90])
def test_nested_and_touching_boxes(degrees):
    rows = [[0, 0, 40, 20, 0], [0, 0, 10, 4, 1], [10, 0, 20, 20, 0], [40, 0, 40, 20, 0], [40, 20, 40, 20, 0]]
    boxes = OrientedBoxes([*rows, [0, 0, 0, 0, 0]]).moved(affine.turning(degrees))
    assert boxes[0].iou(boxes)[0] == pytest.approx([1, 0.05, 0.5, 0, 0, 0], abs=1e-6)
    assert boxes.iou(boxes[0])[:, 0] == pytest.approx([1, 0.05, 0.5, 0, 0, 0], abs=1e-6)
    assert boxes[:3].nms(np.array([3, 2, 1.0]), np.zeros(3, int), 0.4).tolist() == [0, 1]


def test_a_rectangles_corners_come_back_far_from_the_origin():
    corners = shapely.get_coordinates(polygons(random_boxes(200, sides=(2, 900)))).reshape(-1, 5, 2) + 40_000.123
    ragged = [ring[: 4 + i % 2] for i, ring in enumerate(corners)]
    for outlines in (corners, corners[:, :4], corners[:, [2, 0, 1, 3]], ragged):
        assert corner_gap(corners, OrientedBoxes.around(outlines).corners) < 0.01


def test_the_box_around_an_outline_is_the_smallest():
    rng = np.random.default_rng(0)
    outlines = [rng.uniform(0, 50, (count, 2)) for count in rng.integers(1, 12, 200)]
    boxes, points = OrientedBoxes.around(outlines), [shapely.MultiPoint(outline) for outline in outlines]
    assert boxes.areas == pytest.approx(shapely.area(shapely.oriented_envelope(points)), rel=2e-3, abs=1e-3)
    assert shapely.covers(shapely.buffer(shapely.convex_hull(polygons(boxes)), 1e-3), points).all()


@pytest.mark.parametrize("outline", [[(0, 0), (80, 0), (88, 20), (8, 20)], [(0, 0), (40, 0), (0, 20)]])
def test_a_skewed_quadrilateral_and_a_cut_off_corner_keep_their_angle(outline):
    degrees = np.arange(-89, 90)
    boxes = OrientedBoxes.around([affine.map_points(affine.turning(-turn), np.array(outline)) for turn in degrees])
    assert np.degrees(boxes.angles) == pytest.approx(degrees, abs=1e-3)


@pytest.mark.parametrize("scale", [(2, 2), (-1, 1), (0.5, -0.5)])
def test_moved_boxes_follow_their_corners(scale):
    boxes, matrix = random_boxes(100), affine.scaling(scale, (7, -3)) @ affine.turning(25)
    assert corner_gap(affine.map_points(matrix, boxes.corners), boxes.moved(matrix).corners) < 1e-3


def test_unequal_scales_keep_a_squares_angle_and_commute_with_turns():
    boxes, turn = OrientedBoxes.joined([random_boxes(50), random_boxes(50, sides=(30, 30))]), affine.turning(90)
    matrix = affine.scaling((1.0, 1.004))
    assert corner_gap(affine.map_points(matrix, boxes.corners), boxes.moved(matrix).corners) < 0.15
    turned_first = boxes.moved(turn).moved(affine.scaling((1.004, 1.0)))
    assert corner_gap(boxes.moved(matrix).moved(turn).corners, turned_first.corners) < 1e-3


@pytest.mark.parametrize(
    ("boxes", "window"),
    [(random_boxes(200), (20, 30, 70, 90)), (random_boxes(200), (50, 50, 55, 53)), (whole_boxes(200), (1, 2, 4, 4))],
)
def test_a_clipped_box_fits_the_visible_part_at_the_same_angle(boxes, window):
    visible = shapely.intersection(polygons(boxes), shapely.box(*window), grid_size=1e-9)
    cut, is_seen = boxes.clipped(window), shapely.area(visible) > 1e-4
    assert boxes.share_inside(window) == pytest.approx(shapely.area(visible) / boxes.areas, abs=1e-5)
    assert cut.areas[shapely.is_empty(visible)].max() == 0
    for part, angle, corners in zip(visible[is_seen], boxes.angles[is_seen], cut.corners[is_seen], strict=True):
        level = shapely.affinity.rotate(part, -float(angle), (0, 0), True).envelope
        expected = shapely.get_coordinates(shapely.affinity.rotate(level, float(angle), (0, 0), True))
        if np.abs(np.sin(2 * angle)) > 1e-3 or level.area < 1.01 * part.area:  # or else a sliver may stick out
            assert corner_gap(expected[None], corners[None]) < 1e-3
    left, top, right, bottom = window
    turned = boxes[is_seen].moved(affine.turning(90)).clipped((top, -right, bottom, -left))
    assert corner_gap(cut[is_seen].moved(affine.turning(90)).corners, turned.corners) < 1e-3


@pytest.mark.parametrize("iou", [0, 0.1, 0.45, 0.7, 1])
@pytest.mark.parametrize(("count", "field"), [(60, 40), (1200, 150)])
def test_nms_is_the_plain_greedy_algorithm(count, field, iou):
    boxes, rng = random_boxes(count, field, sides=(8, 40)), np.random.default_rng(0)
    scores, labels = rng.random(count).round(2), rng.integers(0, 2, count)
    clashes, expected = (boxes.iou(boxes) > iou) & (labels[:, None] == labels), []
    for box in np.argsort(-scores, kind="stable"):
        if not clashes[box, expected].any():
            expected.append(box)
    assert boxes.nms(scores, labels, iou).tolist() == expected
