import json
import multiprocessing
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from r2mm.data.samples import Sample
from r2mm.evaluation.scoring import coco_scores, detection_scores, voc07_score
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import UprightBoxes


def found(boxes, scores=None, labels=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    scores, labels = np.ones(len(boxes)) if scores is None else scores, [0] * len(boxes) if labels is None else labels
    return Detections(UprightBoxes(boxes), np.array(labels, int), np.array(scores, float))


def test_cocos_published_example(real_data):
    truth = json.loads((real_data / "coco_scores/instances_val2014_100.json").read_text())
    results = json.loads((real_data / "coco_scores/instances_val2014_fakebbox100_results.json").read_text())
    label = {category["id"]: i for i, category in enumerate(truth["categories"])}

    def column(entries, image, key):
        return np.array([entry[key] for entry in entries if entry["image_id"] == image["id"]])

    def boxes_and_labels(entries, image):
        xywh = column(entries, image, "bbox").reshape(-1, 2, 2)
        return xywh.cumsum(1).reshape(-1, 4), [label[i] for i in column(entries, image, "category_id")]

    samples, detections = [], []
    for image in sorted(truth["images"], key=lambda image: image["id"]):
        sample = Sample.of("/", image["width"], image["height"], *boxes_and_labels(truth["annotations"], image))
        sample.areas, sample.crowd = (column(truth["annotations"], image, key) for key in ("area", "iscrowd"))
        boxes, labels = boxes_and_labels(results, image)
        samples.append(sample)
        detections.append(found(boxes, column(results, image, "score"), labels))
    scores = coco_scores(samples, detections, [category["name"] for category in truth["categories"]])
    assert [round(scores[key], 3) for key in ("AP", "AP50", "AP75")] == [0.505, 0.697, 0.573]


def test_mmdets_figure_on_voc(real_data):
    folder, samples, detections = real_data / "voc_scores", [], []
    classes = (folder / "classes.txt").read_text().split()
    for path in sorted((folder / "Annotations").iterdir()):
        objects = ET.parse(path).findall("object")
        boxes = [[float(o.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")] for o in objects]
        samples.append(Sample.of("/", 9999, 9999, boxes, [classes.index(o.findtext("name")) for o in objects]))
        samples[-1].difficult = np.array([o.findtext("difficult") == "1" for o in objects])
        listed = folder / "detections" / f"{path.stem}.txt"
        rows = np.array(listed.read_text().split() if listed.exists() else [], float).reshape(-1, 6)
        detections.append(found(rows[:, 2:], rows[:, 1], rows[:, 0]))
    assert voc07_score(samples, detections) == pytest.approx(0.6075, abs=5e-5)


def test_one_of_two_boxes_under_each_protocol_and_with_the_other_difficult():
    sample, one = Sample.of("/", 99, 99, [[0, 0, 20, 20], [50, 50, 70, 70]], [0, 0]), found([0, 0, 20, 20])
    assert voc07_score([sample], [one]) == pytest.approx(6 / 11)
    assert coco_scores([sample], [one], ["a"])["AP"] == pytest.approx(51 / 101)
    sample.difficult[1] = True
    for detections in (one, found(sample.boxes, [0.5, 0.9])):
        assert voc07_score([sample], [detections]) == 1
        assert coco_scores([sample], [detections], ["a"])["AP"] == pytest.approx(1)


def test_no_detections_score_zero_and_an_absent_class_has_no_ap():
    sample = Sample.of("/", 99, 99, [[0, 0, 20, 20]], [0])
    scores = coco_scores([sample], [found([])], ["a", "b"])
    assert scores["AP"] == voc07_score([sample], [found([])]) == 0 and scores["AP_per_class"] == {"a": 0, "b": None}


def test_a_dense_image_is_not_cut_at_a_hundred_boxes():
    boxes = np.arange(300)[:, None] * [10, 0, 10, 0] + [0, 0, 8, 8]
    scores = coco_scores([Sample.of("/", 3000, 9, boxes, [0] * 300)], [found(boxes)], ["a"])
    assert scores["AP"] == pytest.approx(1) and scores["detections_scored"] == 500


def test_each_layout_adds_its_own_figure_and_dota_needs_more_than_half():
    sample, half = Sample.of("/", 99, 99, [[0, 0, 19, 19]], [0]), found([0, 0, 19, 9])
    scores = {layout: detection_scores([sample], [half], ["a"], layout) for layout in ("voc", "dota", "yolo")}
    assert scores["voc"]["AP50_VOC07"] == 1 and scores["dota"]["AP50_DOTA"] == 0
    assert scores["voc"].keys() - scores["yolo"].keys() == {"AP50_VOC07"}
    assert scores["dota"].keys() - scores["yolo"].keys() == {"AP50_DOTA"}


def half_found_ap():
    sample = Sample.of("/", 99, 99, [[0, 0, 20, 20], [50, 50, 70, 70]], [0, 0])
    return coco_scores([sample] * 50, [found([0, 0, 20, 20])] * 50, ["a"])["AP"]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_scores_after_its_parent_has():
    assert half_found_ap() == pytest.approx(51 / 101)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(half_found_ap).get(60) == pytest.approx(51 / 101)
