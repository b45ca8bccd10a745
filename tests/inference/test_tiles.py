from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks import assert_same_objects, painted, patch_finder

import r2mm
from r2mm.data.formats.coco import write_coco
from r2mm.data.images import list_images, read_image, write_image
from r2mm.data.samples import Sample
from r2mm.data.windows import windows, windows_around
from r2mm.evaluation.evaluator import count_same
from r2mm.structures.affine import turning_image
from r2mm.structures.boxes import OrientedBoxes, UprightBoxes


def turned(grid, width, height):
    return sorted(UprightBoxes(grid).moved(turning_image(90, width, height)[0]).values.tolist())


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from([1, 0.6]), st.booleans())
def test_windows_cover_the_image_overlap_and_turn_with_it(width, height, scale, may_shrink):
    sizes = int(128 / scale), 32 / scale, 1 if may_shrink else int(128 / scale)
    grid = windows(width, height, *sizes)
    assert painted(width, height, grid).all()
    assert all(np.diff(np.unique(grid[:, 0])) <= grid[0, 2] - 32 / scale + 1) and grid[0, 2] <= int(128 / scale)
    assert turned(grid, width, height) == sorted(windows(height, width, *sizes).tolist())


def test_windows_are_no_larger_than_it_takes():
    assert windows(1400, 100, 1280, 100).tolist() == [[0, 0, 750, 100], [650, 0, 1400, 100]]


@given(st.integers(1, 900), st.integers(1, 900), st.integers(1, 200))
def test_windows_around_points_turn_with_them(width, height, side):
    offsets = np.array([(-0.25, -0.25), (0.25, -0.25), (0.5, 0.1)]) * (width, height)
    grid, other = windows_around(offsets, width, height, side), offsets[:, ::-1] * (1, -1)
    assert turned(grid, width, height) == sorted(windows_around(other, height, width, side).tolist())


def test_each_object_comes_back_once_and_whole_even_one_larger_than_a_tile():
    boxes = [[x, y, x + 20, y + 14] for x in range(3, 770, 27) for y in range(2, 400, 19)] + [[90, 450, 500, 600]]
    (found,) = patch_finder(scale=1.0, tile=128, overlap=32, image_sides=(801,) * 3)(painted(801, 613, boxes))
    assert len(boxes) > 600 and sorted(found.boxes.tolist()) == sorted(boxes)


@pytest.mark.parametrize("box_type", ["upright", "oriented"])
@pytest.mark.parametrize("seed", range(4))
def test_slanted_bars_shorter_and_longer_than_the_overlap_are_counted_once(box_type, seed):
    rng, image = np.random.default_rng(seed), np.zeros((701, 830, 3), np.uint8)
    centers = np.dstack(np.meshgrid(np.arange(70, 780, 115), np.arange(65, 650, 115))).reshape(-1, 2)
    sizes = rng.uniform((15, 8, -np.pi / 2), (100, 14, np.pi / 2), (len(centers), 3))
    for corners in OrientedBoxes(np.hstack([centers, sizes])).corners:
        cv2.fillConvexPoly(image, corners.round().astype(int), (255, 255, 255))
    whole, tiled = (
        patch_finder(box_type, scale=1.0, tile=tile, overlap=32, image_sides=(830,) * 3)(image)[0]
        for tile in (900, 128)
    )
    assert len(whole) == len(centers)
    assert_same_objects(tiled, whole, pixels=2.5 if box_type == "oriented" else 0)


def test_small_objects_in_large_images_are_trained_on_crops_and_scored_whole(tiny_run, tmp_path):
    boxes = [[x, y, x + 12, y + 12] for x in range(5, 150, 40) for y in range(5, 100, 40)]
    for split, grey in (("train", 0), ("val", 9)):
        write_image(path := tmp_path / split / f"{split}.png", painted(170, 110, boxes).clip(grey))
        write_coco(tmp_path / split / "annotations.json", ["square"], [Sample.of(path, 170, 110, boxes, [0] * 12)])
    run = tiny_run(data=tmp_path)
    described = r2mm.Detector(run / "last.pth", "cpu").card.input
    assert (described.scale, described.size, described.image_sides) == (2.0, 64, (170,) * 3)
    assert not (run / "tiles").exists()
    assert r2mm.test(run / "last.pth", config=run / "config.py", device="cpu")["images"] == 1


def test_tiles_keep_the_exact_detectors_promise(real_data):
    detector = r2mm.Detector("sbdet_n_exact_bccd", "cpu", min_score=0.2)
    detector.card = replace(
        detector.card, input=replace(detector.card.input, size=192, scale=0.5, tile=192, overlap=80)
    )
    image = read_image(list_images(real_data / "bccd")[0])[:479, :637]
    same, compared = count_same(*detector([image, np.rot90(image)]), 1, 637, 479)
    assert same == pytest.approx(compared) and compared > 30


def test_a_scenes_picture_is_put_together_from_its_tiles():
    detector = patch_finder(scale=0.8, tile=128, overlap=32, image_sides=(600,) * 3)
    detector.picture_side, image = lambda _: 200, painted(600, 390, [(30, 60, 450, 210), (510, 300, 600, 390)])
    difference = detector(image)[0].overview - cv2.resize(image, (200, 130), interpolation=cv2.INTER_AREA).astype(int)
    assert np.abs(difference).mean() < 1 and np.abs(difference).max() < 128
