import numpy as np

from r2mm.data.drawing import class_colour, contact_sheet, draw_caption, draw_comparison, draw_objects
from r2mm.data.samples import Sample
from r2mm.structures.boxes import UprightBoxes
from r2mm.structures.instances import Instances


def objects(boxes, labels):
    return Instances(UprightBoxes(boxes), np.array(labels, int))


def test_boxes_are_drawn_on_a_copy():
    image = np.zeros((100, 200, 3), np.uint8)
    drawn = draw_objects(image, objects([[20, 40, 60, 90], [150, -5, 300, 50]], [0, 1]), ["a", "b"], [0.9, 0.5])
    assert tuple(drawn[90, 40]) == class_colour(0) != class_colour(1) == tuple(drawn[50, 170])
    assert not image.any() and not drawn[45:85, 25:55].any()
    assert draw_objects(image[:3, :3], objects([[0, 0, 2, 2]], [0]), ["a long name"]).shape == (3, 3, 3)
    assert not draw_objects(image, objects([], []), ["a"]).any()


def test_non_latin_names_get_their_own_letters():
    image = np.zeros((100, 200, 3), np.uint8)
    first, second = (draw_objects(image, objects([[20, 40, 60, 90]], [0]), [name]) for name in ("кот", "ток"))
    assert (first != second).any()


def test_a_caption_does_not_cover_a_neighbour():
    image, stacked = np.zeros((200, 200, 3), np.uint8), [[80, top, 100, top + 20] for top in (60, 82, 104)]
    drawn = draw_objects(image, objects(stacked, [0] * 3), ["cell"], [0.7, 0.9, 0.8])
    assert not any(drawn[top + 1 : bottom, 81:100].any() for _, top, _, bottom in stacked)
    assert drawn[48:59, 80:100].any() and drawn[:10, :20].any()  # the top one's caption, and a legend for the rest


def test_a_dense_image_gets_a_legend_in_its_emptiest_corner():
    grid = [[x, y, x + 12, y + 12] for x in range(0, 300, 15) for y in range(0, 300, 15) if x < 180 or y < 240]
    drawn = draw_objects(np.zeros((300, 300, 3), np.uint8), objects(grid, np.arange(len(grid)) % 2), ["a", "b"])
    assert not any(drawn[top + 1 : bottom, left + 1 : right].any() for left, top, right, bottom in grid)
    assert tuple(drawn[-1, -1]) in (class_colour(0), class_colour(1))


def test_a_comparison_tells_labels_from_detections_on_a_shrunk_image():
    truth, found = Sample.of("/", 800, 400, [[200, 200, 280, 280]], [0]), objects([[400, 200, 480, 280]], [0])
    drawn = draw_comparison(np.zeros((200, 400, 3), np.uint8), truth, found, ["a"])
    assert tuple(drawn[100, 120]) == (255, 255, 255) and tuple(drawn[100, 220]) == class_colour(0)
    assert draw_comparison(drawn, truth[:0], found[:0], ["a"]).shape == drawn.shape


def test_a_classifiers_caption_sits_in_a_corner():
    drawn = draw_caption(np.zeros((224, 224, 3), np.uint8), "forest\n0.93", 2)
    assert tuple(drawn[0, 0]) == class_colour(2) and not drawn[20:].any()


def test_contact_sheet_keeps_order_and_shape():
    sheet = contact_sheet([np.full((10, 40, 3), 100 + index, np.uint8) for index in range(3)], 2, 50)
    assert sheet.shape == (100, 100, 3)
    assert sheet[[25, 25, 75, 75, 5], [25, 75, 25, 75, 25], 0].tolist() == [100, 101, 102, 32, 32]
