"""Ways in which prediction once gave a wrong answer in silence, or a traceback."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import assert_same_objects, painted, patch_finder, texture, write_model
from PIL import Image

import r2mm
from r2mm.data.images import write_image
from r2mm.errors import UserError
from r2mm.structures.bands import Bands
from r2mm.structures.thresholds import Thresholds

SQUARES = [(x, y, x + 20, y + 20) for x in range(5, 300, 41) for y in range(5, 200, 37)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.pth", described=dict(size=96, image_sides=(96,) * 3))


@pytest.mark.parametrize("tile", [400, 128])
def test_an_object_that_may_be_either_class_is_counted_once(tile):
    rng = np.random.default_rng(0)  # so tiles disagree on the class
    either = dict(score=lambda _: rng.uniform(0.6, 0.7, 2).tolist(), classes=("a", "b"))
    (found,) = patch_finder(**either, scale=1.0, tile=tile, overlap=32, image_sides=(320,) * 3)(
        painted(320, 220, SQUARES)
    )
    assert sorted(map(tuple, found.boxes.tolist())) == SQUARES and set(found.names) == {"a", "b"}


def test_fitted_thresholds_are_used_unless_others_are_given():
    by_size = dict(score=lambda size: [0.4, 0] if size < 25 else [0, 0.4], classes=("small", "large"))
    detector = patch_finder(**by_size, image_sides=(128,) * 3)
    image = painted(128, 96, [(5, 5, 25, 25), (50, 40, 90, 80)])
    assert detector.thresholds.scores == (0.25, 0.25) and len(detector(image)[0]) == 2
    opened = replace(detector.card, thresholds=Thresholds((0.3, 0.5), 0.4)), detector.run
    assert r2mm.Detector(opened)(image)[0].names == ["small"]
    assert r2mm.Detector(opened, min_score=0.35).thresholds == Thresholds((0.35, 0.35), 0.4)
    assert r2mm.Detector(opened, iou=0.9).thresholds == Thresholds((0.3, 0.5), 0.9)


@pytest.mark.parametrize("kind", ["array", "tensor", "PIL"])
def test_each_frame_of_a_reused_buffer_gets_its_own_result(kind):
    def frames():
        array, picture = np.zeros((96, 128, 3), np.uint8), Image.new("RGB", (128, 96))
        for count in range(1, 6):
            array[:] = painted(128, 96, [(22 * i + 2, 9, 22 * i + 20, 30) for i in range(count)])
            picture.paste(Image.fromarray(array))
            yield {"array": array, "tensor": torch.from_numpy(array), "PIL": picture}[kind]

    assert list(map(len, patch_finder().stream(frames()))) == [1, 2, 3, 4, 5]


def test_a_hot_pixel_in_a_12_bit_image_hides_nothing():
    image = painted(128, 96, SQUARES[:2]).astype(np.uint16) * 16
    image[90, 120, 1] = 65535
    assert len(patch_finder()(image)[0]) == 2


def test_the_real_hot_pixel_hides_no_cell(real_data):
    folder = real_data.parent / "faults" / "predict"
    found = r2mm.Detector("sbdet_n_exact_bccd", "cpu")([folder / "clean12.png", folder / "one_hot_pixel.png"])
    assert list(map(len, found)) == [19, 19]


def test_floats_from_0_to_1_are_refused_by_a_model_of_12_bit_data():
    detector, image = patch_finder(bands=Bands(intensity=((100, 4000),) * 3)), painted(128, 96, SQUARES[:2])
    assert len(detector(image.astype(np.uint16) * 16)[0]) == 2
    with pytest.raises(UserError, match=r"from 0.2 to 0.7.* from 100 to 4000"):
        detector(image / 510 + 0.2)


@pytest.mark.parametrize(("flag", "value"), [("min-score", 25), ("min-score", "nan"), ("iou", -1), ("scale", 0)])
def test_a_setting_out_of_range_is_refused(cli, model, scenes, flag, value):
    status, _, errors = cli("predict", model, scenes / "test", f"--{flag}={value}")
    assert status == 1 and flag.replace("-", "_") + " must be" in errors


def test_tensors_batches_and_folders_give_the_arrays_result(model, tmp_path):
    detector, image = r2mm.Detector(model, "cpu", "torch", False), texture(96, 80)
    write_image(tmp_path / "image.png", image)
    tensor, (expected,) = torch.from_numpy(image).permute(2, 0, 1), detector(image)
    sources = [tensor, (tensor / 255).requires_grad_(), torch.stack([tensor] * 2), image[None], [tmp_path, tmp_path]]
    results = [*(found for source in sources for found in detector(source)), *detector.stream(str(tmp_path))]
    assert len(results) == 8
    for found in results:
        assert_same_objects(found, expected)
    with pytest.raises(UserError, match="not NoneType"):
        detector(None)  # what cv2.imread gives for a missing file


IN_A_SERVER = """
import ctypes, sys, numpy, torch, r2mm
from r2mm.inference.runtimes import without_tf32
torch.backends.cudnn.conv.fp32_precision = "ieee"
r2mm.Detector(sys.argv[1], "cpu")(numpy.zeros((96, 96, 3), "uint8"))
with without_tf32():  # as on a GPU
    pass
assert torch.backends.cudnn.conv.fp32_precision == "ieee"
assert not (heavy := {"mmdet", "mmengine", "timm", "torchvision", "rasterio"} & set(sys.modules)), heavy
if sys.platform == "linux":  # a large block still gets a mapping of its own, which goes back to the system
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.sbrk.argtypes = [ctypes.c_size_t], [ctypes.c_ssize_t]
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    assert libc.malloc(1 << 28) > libc.sbrk(0)
"""


def test_a_detector_leaves_its_process_as_it_was(model, root):
    subprocess.run([sys.executable, "-c", IN_A_SERVER, model], check=True, cwd=root)
