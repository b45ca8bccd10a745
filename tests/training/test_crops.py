"""Crops, drawn from red objects on black."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile

from r2mm.data import scaled
from r2mm.data.crops import CropChooser
from r2mm.data.images import measure_bands, write_image
from r2mm.data.samples import Sample
from r2mm.openmmlab.boxes import from_mmdet
from r2mm.openmmlab.mosaic import FastMosaic
from r2mm.openmmlab.transforms import Reorient
from r2mm.structures.bands import GREY
from r2mm.structures.boxes import OrientedBoxes, UprightBoxes

BOXES = [[40, 30, 120, 70], [300, 200, 360, 280], [180, 90, 240, 130]]


def scene(path, shapes, labels=None, size=(400, 300)):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for corners in shapes.corners:
        cv2.fillPoly(image, [((corners - 0.5) * 16).round().astype(np.int32)], (255, 0, 0), shift=4)
    tifffile.imwrite(path, image, tile=(64, 64)) if path.suffix == ".tif" else write_image(path, image)
    return Sample.of(path, *size, shapes, [0] * len(shapes) if labels is None else labels)


def crops_of(samples, count, scale=0.5, **settings):
    mosaic, items = FastMosaic(64, **{"scale": 0.25, "mosaic": 0.0, **settings}), []
    mosaic.read_from(samples, measure_bands([sample.path for sample in samples]), dict(scale=scale))
    for position in range(count):
        np.random.seed(position)
        items.append(Reorient(turns=True)(mosaic(dict(seed=(0, 0, position)))))
    return mosaic, items


def assert_boxes_are_on_their_pixels(items, turned=False):
    ys, xs = np.mgrid[:64, :64]
    whole = 0
    for item in items:
        red, covered = (item["img"][..., 2] > 128) & (item["img"][..., 0] < 60), np.zeros((64, 64), bool)
        for corners in from_mmdet(item["gt_bboxes"]).corners:
            points = zip((xs + 0.5).ravel(), (ys + 0.5).ravel(), strict=True)
            depth = np.reshape([cv2.pointPolygonTest(corners, point, True) for point in points], (64, 64))
            covered |= depth > -1.5
            # A turned box that the crop cuts keeps its angle, so it may reach past its object.
            if not turned or (corners.min() > 1 and corners.max() < 63):
                whole += 1
                assert red[depth > 1.5].all()
        assert (red & ~covered).sum() < 0.1 * 40 * 30 * 1.25**2 * 1.3  # only slivers go without a box
    assert whole > len(items) / 4


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_upright_boxes_stay_on_their_pixels(mosaic, tmp_path):
    assert_boxes_are_on_their_pixels(crops_of([scene(tmp_path / "a.png", UprightBoxes(BOXES))], 40, mosaic=mosaic)[1])


def test_oriented_boxes_stay_on_their_pixels_at_any_angle(tmp_path):
    shapes = OrientedBoxes([[80, 60, 70, 26, 0.5], [300, 220, 64, 30, -1.0]])
    _, items = crops_of([scene(tmp_path / "a.png", shapes)], 60)
    assert_boxes_are_on_their_pixels(items, turned=True)
    angles = np.concatenate([from_mmdet(item["gt_bboxes"]).values[:, 4] for item in items]) % np.pi
    assert np.histogram(angles, 6, (0, np.pi))[0].all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_data_that_outgrows_the_cache_is_read_as_needed_and_a_tiled_scene_by_window(suffix, tmp_path, monkeypatch):
    samples = [scene(tmp_path / f"{i}.{suffix}", UprightBoxes(BOXES[i:])) for i in range(3)]
    monkeypatch.setattr(scaled, "CACHE_BYTES", 150_000)
    shrunk, whole = [], scaled.ScaledImages._whole
    monkeypatch.setattr(scaled.ScaledImages, "_whole", lambda self, i, view: shrunk.append(i) or whole(self, i, view))
    mosaic, items = crops_of(samples, 40)
    assert len(mosaic.images.cache) == 1 and mosaic.images._recent
    assert len(shrunk) == 1 if suffix == "tif" else 1 < len(shrunk) <= 3
    assert_boxes_are_on_their_pixels(items)


def test_an_object_larger_than_a_crop_is_kept(tmp_path):
    _, items = crops_of([scene(tmp_path / "a.png", UprightBoxes([[20, 20, 380, 280]]))], 20, scale=1)
    assert all(len(item["gt_bboxes"]) == 1 for item in items)
    assert max(from_mmdet(item["gt_bboxes"]).areas[0] for item in items) == 64 * 64


def test_a_rare_class_and_an_empty_image_are_drawn(tmp_path):
    common = scene(tmp_path / "common.png", UprightBoxes(BOXES))
    rare = replace(common, labels=np.array([0, 0, 1]))
    samples = [*[common] * 30, rare, scene(tmp_path / "empty.png", UprightBoxes())]
    np.random.seed(0)
    chooser = CropChooser(samples)
    shares = np.bincount([chooser.image() for _ in range(20_000)]) / 20_000
    assert shares[30] > 2 * shares[:30].mean() and shares[31] > 0.1 / 32
    labels = np.concatenate([item["gt_bboxes_labels"] for item in crops_of(samples, 300)[1]])
    assert (labels == 1).mean() > 3 / 93  # three times its share of the objects


def test_no_crop_is_all_no_data(tmp_path):
    image = np.full((300, 400), np.nan, np.float32)
    image[:, :200] = np.random.default_rng(0).uniform(0, 100, (300, 200))
    tifffile.imwrite(tmp_path / "a.tif", image)
    _, items = crops_of([Sample.of(tmp_path / "a.tif", 400, 300, BOXES[:1], [0])], 150, scale=1)
    assert min(np.abs(item["img"] - GREY).max() for item in items) > 0.01
    assert sum(not len(item["gt_bboxes"]) for item in items) > 10  # the background is still drawn


def test_mixup_needs_no_mosaic(tmp_path):
    _, items = crops_of([scene(tmp_path / "a.png", UprightBoxes(BOXES))], 10, mixup=1.0)
    assert sum((np.abs(item["img"][..., 2] - 128.0) < 50).mean() > 0.1 for item in items) > 5
