import json

import numpy as np
import onnx
import pytest
import timm
import torch
from networks import assert_same_objects, texture, write_model

import r2mm
from r2mm.checkpoints.card import ModelCard
from r2mm.data.images import read_image
from r2mm.errors import UserError
from r2mm.inference.loading import load_network
from r2mm.structures.inputs import ModelInput

EXACT = "sbdet_n_exact_bccd"


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return r2mm.export(trained / "last.pth", out=tmp_path_factory.mktemp("export") / "model.onnx")


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_each_runtime_gives_pytorchs_boxes_on_non_square_images(runtime, exported, trained, scenes):
    image = read_image(scenes / "test/test_0000.jpg")
    images = [image[:40], image[:40], image[:, :31]]
    expected = r2mm.Detector(trained / "last.pth", "cpu", min_score=0.002, iou=1)(images)
    for ours, theirs in zip(
        r2mm.Detector(exported, runtime=runtime, min_score=0.002, iou=1)(images), expected, strict=True
    ):
        assert len(theirs) >= 3
        np.testing.assert_allclose(ours.boxes[:3], theirs.boxes[:3], atol=0.02)


def test_an_export_describes_itself_and_scores_the_same(exported, trained, scenes, root):
    metadata = {entry.key: entry.value for entry in onnx.load(exported).metadata_props}
    assert json.loads(metadata["classes"]) == ["plane", "boat", "star"]
    assert json.loads(metadata["preprocessing"])["input_size"] == 64
    assert str(root).encode() not in exported.read_bytes()
    scores = [
        r2mm.test(path, data=scenes, work_dir=exported.parent, device="cpu")["AP"]
        for path in (exported, trained / "last.pth")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_the_exact_detector_as_a_program_of_any_size(tmp_path):
    r2mm.export(EXACT, out=tmp_path / "model.pt2")
    program, network = torch.export.load(tmp_path / "model.pt2").module(), load_network(EXACT)[1]
    for images in (torch.rand(1, 3, 64, 64), torch.rand(3, 3, 96, 64)):
        torch.testing.assert_close(program(images), network(images), rtol=1e-3, atol=1e-2)
    with pytest.raises(UserError, match="can run code"):
        r2mm.Detector(tmp_path / "model.pt2")


def test_a_classifier_in_onnx_and_safetensors(cli, trained_classifier, class_folders):
    assert cli("export", trained_classifier / "last.pth", "--out", "out", "--format", "onnx", "safetensors")[0] == 0
    paths = (trained_classifier / "last.pth", "out/last.onnx", "out/last.safetensors")
    expected, *others = (r2mm.Classifier(path, "cpu")(class_folders / "dark/0.png")[0] for path in paths)
    for other in others:
        np.testing.assert_allclose(other.scores, expected.scores, atol=2e-3)


def test_an_export_that_disagrees_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("r2mm.inference.export.HALF_TOLERANCE", 0)
    with pytest.raises(UserError, match="differs from PyTorch"):
        r2mm.export(trained / "last.pth", out=tmp_path / "model.safetensors")
    assert not any(tmp_path.iterdir())


TIMM = dict(backbone=dict(type="TimmBackbone", name="mobilenetv4_conv_small_035"), neck=dict(type="YOLOv8Neck"))


@pytest.mark.parametrize(
    "options", [dict(box_type="oriented", bands=5), dict(exact=False, **TIMM)], ids=["oriented on five bands", "timm"]
)
def test_every_kind_of_detector_exports(options, tmp_path):
    path = write_model(tmp_path / "model.pth", **options)
    as_onnx, as_program, as_safetensors = r2mm.export(path, ["onnx", "pt2", "safetensors"])
    image, detector = texture(160, 96, options.get("bands", 3)), r2mm.Detector(path, "cpu", scale=1, iou=1)
    program = torch.export.load(as_program).module()
    by_program = detector.card, lambda pixels: program(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255)
    for model in (as_onnx, by_program, as_safetensors):
        assert_same_objects(r2mm.Detector(model, "cpu", scale=1, iou=1)(image)[0], detector(image)[0])


@pytest.mark.parametrize("name", ["symnet_n", "r2net_t_exact"])
def test_an_exact_classifier_exports_at_a_size_that_is_no_multiple_of_32(name, tmp_path):
    card = ModelCard("classify", ["a", "b"], dict(name=name, options={}), ModelInput(28), exact=True)
    path = tmp_path / "model.pth"
    torch.save({"r2mm": card.to_plain(), "state_dict": timm.create_model(name, num_classes=2).state_dict()}, path)
    expected, found = (r2mm.Classifier(one, "cpu")(texture(28, 28))[0] for one in (path, r2mm.export(path, "onnx")))
    assert found.scores == pytest.approx(expected.scores, abs=1e-4)


def test_an_export_never_replaces_its_checkpoint_and_names_a_wrong_format(tmp_path):
    path = r2mm.export("r2net_n.mnist", "safetensors", tmp_path)
    for format, message in (("safetensors", "would replace"), ("tflite", "'tflite'")):
        with pytest.raises(UserError, match=message):
            r2mm.export(path, format)
