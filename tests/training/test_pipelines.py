import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmengine import init_default_scope
from PIL import Image

from r2mm.data.formats.coco import write_coco
from r2mm.data.images import write_image
from r2mm.data.samples import Sample
from r2mm.data.turning import turn_image, turn_sample
from r2mm.openmmlab.sampler import SeededSampler

BOX = [30, 20, 70, 44]


def marked_image():
    image = np.zeros((60, 120, 3), np.uint8)
    image[20:44, 30:70] = (255, 0, 0)
    return image


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Red boxes on black. One image is stored on its side, with EXIF orientation 6."""
    folder = tmp_path_factory.mktemp("marked")
    for split in ("train", "val"):
        write_image(folder / split / f"{split}.png", marked_image())
        (exif := Image.Exif())[0x0112] = 6
        Image.fromarray(np.rot90(marked_image())).save(
            folder / split / f"{split}.jpg", exif=exif, quality=100, subsampling=0
        )
        samples = [Sample.of(folder / split / f"{split}.{kind}", 120, 60, [BOX], [0]) for kind in ("png", "jpg")]
        write_coco(folder / split / "annotations.json", ["red"], samples)
    return folder


def dataset(folder, **mosaic):
    init_default_scope("mmdet")
    pipeline = [dict(type="FastMosaic", size=128, **mosaic), dict(type="Reorient", turns=True)]
    return DATASETS.build(dict(type="DetectionFolder", data_root=str(folder), split="train", pipeline=pipeline))


def epoch_of(data, epoch, max_epochs=100):
    sampler = SeededSampler(data, seed=0)
    sampler.max_epochs = max_epochs
    sampler.set_epoch(epoch)
    return [data[draw] for draw in sampler]


def test_boxes_stay_on_their_pixels_through_mosaic_flips_and_turns(marked):
    data = dataset(marked)
    items = [item for epoch in range(30) for item in epoch_of(data, epoch)]
    assert max(len(item["gt_bboxes"]) for item in items) > 1
    for item in items:
        red = (item["img"][..., 2] > 128) & (item["img"][..., 0] < 60)
        for left, top, right, bottom in item["gt_bboxes"].numpy().round().astype(int):
            assert red[top + 1 : bottom - 1, left + 1 : right - 1].all()
            red[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
        assert red.sum() < 0.1 * 40 * 24 * 1.6**2 * 2  # only slivers go without a box


def test_a_sample_depends_on_its_epoch_alone_and_the_mosaic_closes(marked):
    data = dataset(marked, close_last=20, scale=0, translate=0)
    first, other, again = (epoch_of(data, epoch)[0]["img"] for epoch in (3, 4, 3))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    closed = [item for epoch in range(80, 90) for item in epoch_of(data, epoch)]
    assert all(len(item["gt_bboxes"]) == 1 and (item["img"] == 114).all(2).mean() == 0.5 for item in closed)


@pytest.mark.parametrize("degrees", [90, 180, 270, 45])
def test_turned_labels_fit_the_turned_image(degrees):
    y, x = np.mgrid[:100, :140] + 0.5
    image = np.dstack([(((x - 60) / 20) ** 2 + ((y - 40) / 10) ** 2 < 1) * np.uint8(255)] * 3)
    rows, columns = np.nonzero(turn_image(image, degrees)[..., 0] > 127)
    turned = turn_sample(Sample.of("/", 140, 100, [[40, 30, 80, 50]], [0]), degrees)
    np.testing.assert_allclose(turned.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
