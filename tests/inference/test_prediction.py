import argparse
import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
import torch
from PIL import Image

import r2mm
from r2mm.checkpoints.files import shipped_weights
from r2mm.data.images import list_images, read_image
from r2mm.data.resizing import center_crop, letterbox
from r2mm.evaluation.evaluator import count_same
from r2mm.inference.loading import load_network
from r2mm.structures.boxes import UprightBoxes


@pytest.fixture(scope="module")
def detector(trained):
    return r2mm.Detector(trained / "last.pth", "cpu", min_score=0.002)


@pytest.fixture(scope="module")
def photo(scenes):
    return read_image(scenes / "test/test_0000.jpg")


def test_paths_arrays_and_batches_give_the_same_boxes(detector, photo, scenes):
    (alone,) = detector(photo)
    assert len(alone) and (np.diff(alone.scores) <= 0).all()
    others = [detector(scenes / "test")[0], *detector([Image.fromarray(photo), photo[:50], photo])[::2]]
    for other in others:
        np.testing.assert_allclose(other.boxes[:5], alone.boxes[:5], atol=1e-2)


@pytest.mark.parametrize("size", [(1, 1), (7, 900), (97, 130)])
def test_boxes_lie_inside_an_image_of_any_shape(detector, photo, size):
    (found,) = detector(cv2.resize(photo, size))
    assert (found.boxes >= 0).all() and (found.boxes <= size * 2).all()


def test_letterbox_boxes_return_to_the_images_pixels():
    image = np.zeros((333, 1001, 3), np.uint8)
    image[100:200, 300:700] = 255
    canvas, to_canvas = letterbox(image, 320 / 1001)
    rows, columns = np.nonzero(canvas[..., 0] > 127)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    assert canvas.shape == (128, 320, 3)
    np.testing.assert_allclose(UprightBoxes(box).moved(np.linalg.inv(to_canvas)).values, [[300, 100, 700, 200]], atol=2)


@pytest.mark.parametrize("shape", [(97, 130), (480, 641), (321, 319), (33, 50), (1001, 700)])
def test_exact_resizing_commutes_with_a_turn(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for prepare in (lambda x: letterbox(x, 320 / max(shape), True)[0], lambda x: center_crop(x, 63, 0.9, True)):
        np.testing.assert_allclose(prepare(np.rot90(image)), np.rot90(prepare(image)), atol=5e-3)


@pytest.mark.parametrize("name", ["sbdet_n_exact_bccd", "sbdet_n_bccd"])
def test_only_the_exact_detector_returns_the_same_detections_when_turned(name, real_data):
    detector, totals = r2mm.Detector(name, "cpu", min_score=0.2), np.zeros(2)
    for index, path in enumerate(list_images(real_data / "bccd")[: 32 if "exact" in name else 2]):
        image = read_image(path)[: 480 - index * 3, : 640 - index // 2]  # odd and even sides
        upright, *turned = detector([np.rot90(image, quarters) for quarters in range(4)])
        totals += np.sum([count_same(upright, one, k, *image.shape[1::-1]) for k, one in enumerate(turned, 1)], 0)
    same, compared = totals / 6  # each turn compares both ways
    assert (compared > 500 and same == compared) if "exact" in name else same < 0.1 * compared


@pytest.mark.parametrize("name", shipped_weights())
def test_shipped_weights_load_by_name_and_predict(name, cli, scenes):
    assert cli("predict", name, scenes / "test/test_0000.jpg")[0] == 0
    assert Path("predictions/drawn/test_0000.jpg").exists()
    if "." in name:
        card, ours = load_network(name)
        model = timm.create_model(name, pretrained=True).eval()
        images = torch.rand(1, *timm.data.resolve_model_data_config(model)["input_size"])
        assert images.shape[2] == card.input.size and torch.equal(model(images), ours(images))


def test_shipped_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in shipped_weights().values()) < 15e6


def test_predict_writes_json_counts_and_pictures_and_reports_a_bad_file(cli, trained, detector, scenes):
    Path("in/sub").mkdir(parents=True)
    for name in ("=cmd().jpg", "sub/é 图.png", "z.jpg"):
        shutil.copy(scenes / "test/test_0000.jpg", Path("in") / name)
    Path("in/broken.jpg").write_bytes((scenes / "test/test_0000.jpg").read_bytes()[:900])
    for out in ("in/first", "in"):  # the second time, the pictures of the first are no inputs
        status, _, errors = cli(
            "predict", trained / "last.pth", "in", "--out", out, "--min-score", 0.002, "--device", "cpu"
        )
    assert status == 1 and "broken.jpg" in errors
    records, expected = json.loads(Path("in/predictions.json").read_text()), detector("in/z.jpg")[0]
    assert [record["image"] for record in records] == ["=cmd().jpg", "broken.jpg", "sub/é 图.png", "z.jpg"]
    np.testing.assert_allclose(records[3]["detections"][0]["box"], expected.boxes[0], atol=0.02)
    header, first, *rest = csv.reader(Path("in/counts.csv").read_text().splitlines())
    assert header == ["image", "plane", "boat", "star"] and first[0] == "'=cmd().jpg" and len(rest) == 2
    assert sum(map(int, first[1:])) == len(expected) and len(list_images("in/drawn")) == 3


def test_predict_streams_a_video(cli, trained, photo):
    writer = cv2.VideoWriter("film.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 96))
    for _ in range(7):
        writer.write(photo)
    writer.release()
    assert cli("predict", trained / "last.pth", "film.avi")[0] == 0
    assert [r["image"] for r in json.loads(Path("predictions/predictions.json").read_text())] == [
        f"frame {i}" for i in range(7)
    ]
    assert cv2.VideoCapture("predictions/drawn/film.drawn.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 7


def test_a_checkpoint_from_timms_trainer_predicts(tmp_path, photo):
    model = timm.create_model("r2net_n", num_classes=5, small_input=True).eval()
    args = argparse.Namespace(model="r2net_n", num_classes=5, model_kwargs=dict(small_input=True))
    saver = timm.utils.CheckpointSaver(model, torch.optim.SGD(model.parameters()), args, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, 1.0)
    (result,) = r2mm.Classifier(tmp_path / "last.pth.tar", "cpu")(photo[:32, :32])
    expected = model(torch.tensor(photo[:32, :32]).permute(2, 0, 1)[None] / 255).softmax(1)[0].detach()
    np.testing.assert_allclose(result.scores, expected[result.labels], atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sbdet_n_exact_bccd", "sbdet_n_bccd"])
def test_a_gpu_finds_what_a_cpu_does(name, real_data):
    path = list_images(real_data / "bccd")[0]
    on_cpu, on_gpu = (r2mm.Detector(name, device, min_score=0.5)(path)[0] for device in ("cpu", "cuda"))
    assert len(on_cpu) > 5 and np.abs(on_cpu.boxes[:5, None] - on_gpu.boxes).max(2).min(1).max() < (
        0.05 if "exact" in name else 1
    )
