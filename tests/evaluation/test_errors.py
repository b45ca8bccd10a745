import json

import numpy as np
import pytest

from r2mm.data.samples import Sample
from r2mm.evaluation.errors import error_analysis
from r2mm.evaluation.matching import close_pairs
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import UprightBoxes

SPOTS = np.arange(9)[:, None] * [50, 0, 50, 0] + [0, 0, 20, 20]


def found(boxes, labels):
    return Detections(UprightBoxes(boxes), np.array(labels, int), np.linspace(0.9, 0.5, len(labels)))


def test_hits_misses_false_hits_and_wrong_classes():
    samples = [Sample.of("/good", 999, 99, SPOTS[:1], [1]), Sample.of("/bad", 999, 99, SPOTS[:4], [0, 0, 0, 1])]
    # Found, found twice, taken for b, missed, found; and two on the background.
    counted = [found(SPOTS[:1], [1]), found(SPOTS[[0, 0, 1, 3, 7, 8]], [0, 0, 1, 1, 1, 1])]
    result = json.loads(json.dumps(error_analysis(samples, counted, ["a", "b", "c"]), allow_nan=False))
    assert result["confusion"]["matrix"] == [[1, 1, 0, 1], [0, 2, 0, 0], [0, 0, 0, 0], [1, 2, 0, 0]]
    assert result["precision_per_class"] == {"a": 1 / 2, "b": 2 / 5, "c": None}
    assert result["recall_per_class"] == {"a": 1 / 3, "b": 1, "c": None}
    assert result["F1_per_class"] == {"a": 2 / 5, "b": 4 / 7, "c": None}
    assert result["count_error_per_class"] == {"a": 0.5, "b": 1.5, "c": 0}
    assert result["count_bias_per_class"] == {"a": -0.5, "b": 1.5, "c": 0}
    assert [result[key] for key in ("precision", "recall", "count_error", "count_bias")] == [3 / 7, 3 / 5, 1, 0.5]
    assert result["worst_images"] == [dict(index=1, image="/bad", true=4, predicted=6, missed=1, false=3, confused=1)]


def test_the_right_class_takes_a_label_before_a_surer_wrong_one():
    result = error_analysis([Sample.of("/", 99, 99, SPOTS[:1], [0])], [found(SPOTS[[0, 0]], [1, 0])], ["a", "b"])
    assert result["confusion"]["matrix"] == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_crowds_and_difficult_boxes_count_neither_way():
    sample = Sample.of("/", 999, 99, [*SPOTS[:3], [140, 0, 300, 40]], [0] * 4)
    sample.difficult[1:3], sample.crowd[3] = True, True
    result = error_analysis([sample], [found(SPOTS[[0, 1, 3, 4]], [0] * 4)], ["a"])
    assert result["F1"] == 1 and result["count_error"] == 0 and not result["worst_images"]


def test_no_detections_have_no_precision():
    result = error_analysis([Sample.of("/", 999, 99, SPOTS, [0] * 9)], [found([], [])], ["a"])
    assert (result["precision"], result["recall"], result["count_bias"]) == (None, 0, -9)


def test_a_large_scene_is_matched_in_strips_to_the_same_pairs():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 600, (2, 900, 2))
    first, second = (UprightBoxes(np.hstack([one, one + rng.uniform(20, 50, one.shape)])) for one in corners)
    rows, columns, overlaps = close_pairs(first, second)
    table = first.iou(second)
    assert sorted(zip(rows, columns, strict=True)) == list(zip(*np.nonzero(table >= 0.5), strict=True))
    assert len(rows) > 100 and overlaps == pytest.approx(table[rows, columns])
