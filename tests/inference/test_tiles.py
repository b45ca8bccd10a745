from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import r2mm
from r2mm.checkpoints.files import ModelCard
from r2mm.data.formats.coco import write_coco
from r2mm.data.images import list_images, read_image, write_image
from r2mm.data.read import read_dataset
from r2mm.data.samples import Sample
from r2mm.data.tiles import windows
from r2mm.data.turning import turn_boxes
from r2mm.evaluation.evaluator import count_same
from r2mm.evaluation.testing import run_test


def find_white_squares(pixels):
    """A perfect network for one image, so that any error is the tiling's."""
    stats = cv2.connectedComponentsWithStats((pixels[0, ..., 0] > 200).astype(np.uint8))[2][1:, :4]
    boxes = torch.tensor(stats, dtype=torch.float32).view(1, -1, 2, 2).cumsum(2).flatten(2)
    return boxes, torch.full((1, len(stats), 1), 0.9)


def squares(width, height, boxes):
    image = np.zeros((height, width, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return image


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from([1, 0.6]))
def test_windows_cover_the_image_overlap_and_turn_with_it(width, height, scale):
    grid = windows(width, height, 128, scale, 32)
    assert squares(width, height, grid).all()
    assert all(np.diff(np.unique(grid[:, 0])) <= int(128 / scale) - 32 / scale + 1)
    assert sorted(turn_boxes(grid, 1, width, height).tolist()) == sorted(
        windows(height, width, 128, scale, 32).tolist()
    )


def test_each_object_comes_back_once_and_whole_even_one_larger_than_a_tile():
    boxes = [[x, y, x + 20, y + 14] for x in range(3, 770, 27) for y in range(2, 400, 19)] + [[90, 450, 500, 600]]
    card = ModelCard("detect", ["square"], {}, 128, tile_scale=1.0, tile_overlap=32)
    detector = r2mm.Detector((card, find_white_squares))
    detector.batch_size = 1
    (found,) = detector(squares(801, 613, boxes))
    assert len(boxes) > 600 and sorted(found.boxes.tolist()) == sorted(boxes)


def test_small_objects_in_large_images_are_trained_and_scored_in_tiles(tiny_run, tmp_path):
    boxes = [[x, y, x + 12, y + 12] for x in range(5, 150, 40) for y in range(5, 100, 40)]
    for split in ("train", "val"):
        write_image(path := tmp_path / split / f"{split}.png", squares(170, 110, boxes))
        write_coco(tmp_path / split / "annotations.json", ["square"], [Sample.of(path, 170, 110, boxes, [0] * 12)])
    run = tiny_run(data=tmp_path)
    card, tiles = r2mm.Detector(run / "last.pth", "cpu").card, read_dataset(run / "tiles").split("train")
    assert (card.tile_scale, card.input_size, len(tiles)) == (1.0, 64, 15)
    for tile in tiles:
        assert np.array_equal(read_image(tile.path), squares(64, 64, tile.boxes.astype(int)))
    assert run_test(run / "last.pth", run / "config.py", device="cpu")["images"] == 1


def test_tiles_keep_the_exact_detectors_promise(real_data):
    detector = r2mm.Detector("sbdet_n_exact_bccd", "cpu", min_score=0.2)
    detector.card = replace(detector.card, input_size=192, tile_scale=0.5, tile_overlap=80)
    image = read_image(list_images(real_data / "bccd")[0])[:479, :637]
    same, compared = count_same(*detector([image, np.rot90(image)]), 1, 637, 479)
    assert same == pytest.approx(compared) and compared > 30
