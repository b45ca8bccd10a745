"""mmdet's own transforms move oriented boxes with the pixels."""

import cv2
import numpy as np
import pytest
import torch
from mmdet.datasets import transforms
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from r2mm.openmmlab.boxes import MMDetOrientedBoxes, as_mmdet, from_mmdet
from r2mm.structures.boxes import OrientedBoxes, UprightBoxes

BAR = OrientedBoxes([[150, 110, 140, 40, 0.5]])


def painted(boxes, shape):
    canvas = np.zeros(shape[:2], np.uint8)
    return cv2.fillPoly(canvas, np.round((boxes.corners - 0.5) * 16).astype(np.int32), 255, shift=4) > 0


@pytest.mark.parametrize(
    "transform",
    [
        *(transforms.RandomFlip(prob=1.0, direction=way) for way in ("horizontal", "vertical", "diagonal")),
        transforms.Resize(scale=(501, 333), keep_ratio=True),
        transforms.RandomAffine(max_rotate_degree=60, scaling_ratio_range=(0.9, 1.1), border_val=(0, 0, 0)),
        transforms.Rotate(min_mag=40.0, max_mag=40.0, img_border_value=0),
        transforms.Pad(size=(400, 400)),
        transforms.RandomCrop((150, 150)),
        transforms.Expand(prob=1, ratio_range=(1.5, 2)),
        transforms.MinIoURandomCrop(min_ious=(0.1,)),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_boxes_stay_on_their_pixels(transform):
    np.random.seed(0)
    image = np.dstack([painted(BAR, (240, 320)).astype(np.uint8) * 255] * 3)
    results = {"img": image, "img_shape": (240, 320), "gt_bboxes": as_mmdet(BAR)}
    results = transform(results | {"gt_bboxes_labels": np.array([0]), "gt_ignore_flags": np.array([False])})
    boxes = from_mmdet(transforms.PackDetInputs()(results)["data_samples"].gt_instances.bboxes)
    bright, boxed = results["img"][..., 0] > 127, painted(boxes, results["img"].shape)
    assert (bright & boxed).sum() / (bright | boxed).sum() > 0.92


@pytest.mark.parametrize("boxes", [BAR, BAR[:0], UprightBoxes([[1, 2, 3, 4]]), UprightBoxes()])
def test_both_kinds_go_there_and_back_as_copies(boxes):
    theirs = as_mmdet(boxes)
    copies = [from_mmdet(form) for form in (theirs, theirs.tensor, theirs.numpy())]
    theirs.flip_((9, 9))
    for back in copies:
        assert type(back) is type(boxes)
        assert np.array_equal(back.values, boxes.values)


def test_overlaps_conversions_and_points():
    diamond, square = MMDetOrientedBoxes([[0, 0, 2**0.5, 2**0.5, np.pi / 4]]), HorizontalBoxes([[-1.0, -1, 1, 1]])
    assert diamond.convert_to("hbox").numpy() == pytest.approx(square.numpy())
    assert diamond.overlaps(diamond, square).item() == pytest.approx(0.5)
    assert diamond.overlaps(diamond, square, "iof", is_aligned=True).item() == pytest.approx(1)
    assert diamond.find_inside_points(torch.tensor([[0.9, 0], [0.6, 0.6]])).tolist() == [[True], [False]]
    assert diamond.is_inside((9, 9))
    assert not diamond.is_inside((9, 9), all_inside=True)
    assert diamond.is_inside((9, 9), all_inside=True, allowed_border=1)


def test_boxes_are_fitted_to_masks():
    bitmaps = BitmapMasks(painted(BAR, (240, 320))[None], 240, 320)
    for masks in (bitmaps, PolygonMasks([[BAR.corners.ravel()]], 240, 320)):
        assert from_mmdet(masks.get_bboxes("oriented")).iou(BAR).item() > 0.9
