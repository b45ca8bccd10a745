"""What holds for every kind of box, the upright kind's own rules, and the maps that move them."""

import cv2
import numpy as np
import pytest

from r2mm.structures import affine
from r2mm.structures.boxes import BOX_TYPES, UprightBoxes
from r2mm.structures.instances import Instances, joined

UPRIGHT = UprightBoxes([[0, 0, 20, 10], [10, 0, 30, 10], [2, 2, 7, 6], [40, 40, 44, 60]])


@pytest.fixture(params=BOX_TYPES)
def boxes(request):
    return BOX_TYPES[request.param].around(UPRIGHT.corners)


def test_measures(boxes):
    assert boxes.bounds == pytest.approx(UPRIGHT.values, abs=1e-4)
    assert boxes.centers.tolist() == [[10, 5], [20, 5], [4.5, 4], [42, 50]]
    assert boxes.areas.tolist() == [200, 200, 20, 80]
    assert boxes[0].iou(boxes)[0] == pytest.approx([1, 1 / 3, 0.1, 0])
    assert [cv2.contourArea(corners, oriented=True) for corners in boxes.corners] == pytest.approx([200, 200, 20, 80])


def test_clipping_drops_what_lies_outside(boxes):
    window = (5, 0, 25, 5)
    assert boxes.share_inside(window) == pytest.approx([0.375, 0.375, 0.3, 0])
    cut = Instances(boxes, np.arange(4)).clipped(window)
    assert cut.labels.tolist() == [0, 1, 2]
    assert cut.boxes == pytest.approx(np.array([[5, 0, 20, 5], [10, 0, 25, 5], [5, 2, 7, 5]]), abs=1e-4)


def test_nms_keeps_labels_apart_and_gives_the_best_first(boxes):
    scores = np.array([0.5, 0.9, 0.6, 0.7], np.float32)
    assert boxes.nms(scores, np.zeros(4, int), 0.3).tolist() == [1, 3, 2]
    assert boxes.nms(scores, np.array([1, 0, 0, 0]), 0.3).tolist() == [1, 3, 2, 0]


def test_no_boxes(boxes):
    none = type(boxes).around([])
    assert none.moved(affine.turning(30)).clipped((0, 0, 9, 9)).corners.shape == (0, 4, 2)
    assert (none.iou(boxes).shape, boxes.iou(none).shape, none.bounds.shape) == ((0, 4), (4, 0), (0, 4))
    assert none.share_inside((0, 0, 9, 9)).shape == (0,)
    assert len(boxes[none.nms(np.empty(0), np.empty(0, int), 0.5)]) == 0
    assert len(joined([Instances(none, np.empty(0, int)), Instances(boxes, np.arange(4))])) == 4


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_boxes_and_pixels_turn_together(boxes, degrees):
    image = np.zeros((64, 50), np.uint8)
    image[40:60, 40:44] = 255
    matrix, size = affine.turning_image(degrees, 50, 64)
    turned = cv2.warpAffine(image, affine.for_opencv(matrix), size)
    assert np.array_equal(turned, np.rot90(image, degrees // 90))
    left, top, width, height = cv2.boundingRect(turned)
    assert boxes[3].moved(matrix).bounds[0] == pytest.approx([left, top, left + width, top + height], abs=1e-4)


def test_maps_compose_from_the_right():
    matrix = affine.scaling((2, 3), (1, -1)) @ affine.turning(90)
    assert affine.map_points(matrix, np.array([[5.0, 0]])).tolist() == [[1, -16]]


def test_an_upright_box_turns_as_its_ellipse_and_stays_ordered_when_flipped():
    assert UprightBoxes([[-5, -5, 5, 5]]).moved(affine.turning(45)).values[0] == pytest.approx([-5, -5, 5, 5])
    assert UprightBoxes([[1, 2, 3, 4]]).moved(affine.scaling((-1, 1), (10, 0))).values.tolist() == [[7, 2, 9, 4]]
