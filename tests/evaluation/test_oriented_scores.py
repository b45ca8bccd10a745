"""Oriented AP against the two protocols written out as loops, on shapely's polygons."""

import numpy as np
import pytest
import shapely
from shapely import affinity

from r2mm.data.samples import Sample
from r2mm.evaluation.errors import error_analysis
from r2mm.evaluation.scoring import detection_scores
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import OrientedBoxes


def polygon(x, y, width, height, angle):
    upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(upright, angle, use_radians=True)


@pytest.fixture(scope="module")
def scenes():
    rng, samples, found, overlaps = np.random.default_rng(0), [], [], []
    for count in (0, 12, 12, 1, 12, 12, 12):
        boxes, labels = rng.uniform((40, 40, 30, 8, -1.5), (160, 160, 70, 25, 1.5), (count, 5)), np.arange(count) % 2
        samples.append(Sample.of("/", 200, 200, OrientedBoxes(boxes), labels))
        samples[-1].difficult[10:] = True
        seen = rng.integers(max(count, 1), size=2 * count)
        guesses = boxes[seen] + rng.normal(0, (1.2, 1.2, 3, 1, 0.08), (len(seen), 5))
        found.append(
            Detections(OrientedBoxes(guesses), labels[seen] ^ (rng.random(len(seen)) < 0.1), rng.random(len(seen)))
        )
        a, b = (np.array([polygon(*box) for box in one], object) for one in (guesses, boxes))
        overlaps.append(shapely.area(shapely.intersection(a[:, None], b)) / shapely.area(shapely.union(a[:, None], b)))
    return samples, found, overlaps


def reference(scenes, label, least, protocol):
    """Precision and recall, from the best detection down."""
    outcomes, wanted = [], 0
    for sample, found, iou in zip(*scenes, strict=True):
        own, taken = np.flatnonzero(sample.labels == label), set()
        wanted += (~sample.difficult[own]).sum()
        for i in sorted(np.flatnonzero(found.labels == label), key=lambda i: -found.scores[i]):
            near = sorted((j for j in own if iou[i, j] > least), key=lambda j: -iou[i, j])
            if protocol == "coco":
                near = sorted((j for j in near if j not in taken), key=lambda j: sample.difficult[j])
            if not near or not sample.difficult[near[0]]:
                outcomes.append((-found.scores[i], bool(near) and near[0] not in taken))
            taken.update(near[:1])
    hits = np.cumsum([hit for _, hit in sorted(outcomes)])
    return hits / np.arange(1, len(hits) + 1), hits / wanted


def average_precision(scenes, least, protocol, recalls):
    curves = [reference(scenes, label, least, protocol) for label in (0, 1)]
    return np.mean([precision[recall >= r].max(initial=0) for precision, recall in curves for r in recalls])


def test_cocos_protocol_by_polygon_iou(scenes):
    expected = [average_precision(scenes, iou, "coco", np.linspace(0, 1, 101)) for iou in np.linspace(0.5, 0.95, 10)]
    scores = detection_scores(*scenes[:2], ["a", "b"], "yolo")
    assert expected[0] > expected[5] > 0.1
    assert [scores[key] for key in ("AP", "AP50", "AP75")] == pytest.approx([np.mean(expected), *expected[:6:5]])


@pytest.mark.parametrize("layout", ["dota", "voc"])
def test_dotas_eleven_points(scenes, layout):
    scores = detection_scores(*scenes[:2], ["a", "b"], layout)
    assert scores["AP50_DOTA"] == pytest.approx(average_precision(scenes, 0.5, "dota", np.arange(0, 1.1, 0.1)))
    assert "AP50_VOC07" not in scores


def test_recall_at_the_thresholds_is_by_polygon_iou(scenes):
    recalls = error_analysis(*scenes[:2], ["a", "b"])["recall_per_class"]
    assert list(recalls.values()) == pytest.approx([reference(scenes, label, 0.5, "coco")[1][-1] for label in (0, 1)])


def test_crossed_bars_do_not_match_and_the_same_bar_written_otherwise_does():
    sample = Sample.of("/", 99, 99, OrientedBoxes([50, 50, 60, 10, np.pi / 4]), [0])
    for box, ap in (([50, 50, 60, 10, -np.pi / 4], 0), ([50, 50, 10, 60, -np.pi / 4], 1), ([], 0)):
        count = len(box) // 5
        found = Detections(OrientedBoxes(box), np.zeros(count, int), np.ones(count))
        assert detection_scores([sample], [found], ["a"], "dota")["AP"] == pytest.approx(ap)


def test_an_oriented_crowd_excuses_what_lies_inside_it():
    sample = Sample.of("/", 200, 200, OrientedBoxes([[20, 20, 20, 10, 0.5], [120, 120, 90, 60, 0.5]]), [0, 0])
    sample.crowd[1] = True
    boxes = OrientedBoxes([[120, 120, 20, 10, 1], [110, 110, 20, 10, 0], [20, 20, 20, 10, 0.5]])
    found = Detections(boxes, np.zeros(3, int), np.array([0.9, 0.8, 0.7]))
    assert detection_scores([sample], [found], ["a"], "coco")["AP"] == pytest.approx(1)
