"""r2mm against the paper: its Table 7, and its literal transcription on every execution route."""

import copy
import csv
import itertools

import pytest
import torch
from comparing import relative_error

import r2mm
from benchmarks import literal
from r2mm.layers.kernels import routes as execution
from r2mm.layers.kernels.recompute import recomputed
from r2mm.layers.kernels.routes import Routes
from r2mm.models.detector import build_detector, sbdet

ROUTES = {"dense": Routes(), "merged": Routes(merge_up_to=128), "fourier": Routes(fourier_from=0)}
ROUTES["one thread"] = Routes(fourier_from=16, dilation=2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def count(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize("size", "nsm")
def test_every_row_of_table_7(size, real_data):
    rows = sbdet(size).rows()
    with (real_data.parent / "table7.csv").open() as table:
        for row in csv.DictReader(table):
            ours = 0 if row["module"] == "GConcat" else count(rows[int(row["row"])])
            assert ours == int(row[f"{size}_params"]) - (16 if row["module"] == "Head" else 0), row


@pytest.mark.parametrize(("size", "total"), [("n", 2_774_216), ("s", 9_608_544), ("m", 22_593_136)])
def test_totals(size, total):
    assert count(sbdet(size)) == count(literal.SBDet(size)) == total


def test_plain_yolov8_n_has_the_published_size():
    backbone = dict(type="YOLOv8Backbone", equivariance="none")
    parts = dict(backbone=backbone, neck=dict(type="YOLOv8Neck"), bbox_head=dict(type="SBDetHead", num_classes=80))
    assert count(build_detector(parts)) == 3_157_184


def twins(device, dtype=torch.float64, **options):
    """Both implementations with the same weights, and with ours' tensors in the paper's order."""
    torch.manual_seed(0)
    ours, paper = sbdet("n", 3, **options).to(device, dtype), literal.SBDet("n", 3).to(device, dtype)
    tensors = [tensor for row in ours.rows().values() for tensor in row.state_dict(keep_vars=True).values()]
    with torch.no_grad():
        for mine, (name, theirs) in zip(tensors, paper.state_dict().items(), strict=True):
            if theirs.ndim == 1:  # fresh norms would hide a misplaced scale or shift
                theirs.uniform_(0.05, 0.3) if "running" in name else theirs.uniform_(0.5, 1.5)
            mine.copy_(theirs)
    return ours, paper, tensors


def outputs_after_backward(forward, images):
    classes, sides = forward(images)
    flat = torch.cat([x.flatten() for x in classes + sides])
    (flat * torch.arange(len(flat), device=flat.device).sin()).sum().backward()
    return flat


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("route", "training"), [*itertools.product(ROUTES, [True, False]), ("with_cp", True)])
def test_outputs_gradients_and_statistics_equal_the_transcription(route, training, device, monkeypatch):
    monkeypatch.setattr(execution, "routes_for", lambda x: ROUTES.get(route, Routes(64, 20)))
    ours, paper, tensors = twins(device, with_cp=route == "with_cp")
    images = torch.rand(2, 3, 64, 32, dtype=torch.float64, device=device)
    mine = outputs_after_backward(ours.train(training).maps, images)
    assert relative_error(mine, outputs_after_backward(paper.train(training), images)) < 1e-10
    for tensor, (name, theirs) in zip(tensors, paper.state_dict(keep_vars=True).items(), strict=True):
        assert relative_error(tensor.double(), theirs.double()) < 1e-10, name
        if theirs.requires_grad:
            assert relative_error(tensor.grad, theirs.grad) < 1e-7, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ROUTES)
def test_the_fused_copy_equals_the_transcription(route, device):
    ours, paper, _ = twins(device)
    images = torch.rand(1, 3, 96, 64, dtype=torch.float64, device=device)
    fused = r2mm.fuse(ours, ROUTES[route])
    for mine, theirs in zip(fused.maps(images), paper.eval()(images), strict=True):
        assert max(map(relative_error, mine, theirs)) < 1e-10
    assert ours.training and not any("bn" in name or "delta" in name for name in fused.state_dict())


@pytest.mark.parametrize("route", ROUTES)
def test_in_float32_the_cpu_kernels_are_as_near_to_the_transcription_as_its_own_rounding(route, monkeypatch):
    monkeypatch.setattr(execution, "routes_for", lambda x: ROUTES[route])
    ours, paper, tensors = twins("cpu", torch.float32)
    exact, images = copy.deepcopy(paper).double(), torch.rand(2, 3, 96, 64)
    results = []
    for model, forward, dtype in (
        (ours, ours.maps, torch.float32),
        (paper, paper, torch.float32),
        (exact, exact, float),
    ):
        outputs = outputs_after_backward(forward, images.to(dtype))
        in_order = tensors if model is ours else model.state_dict(keep_vars=True).values()
        gradients = torch.cat([tensor.grad.flatten() for tensor in in_order if tensor.requires_grad])
        classes, sides = r2mm.fuse(ours).maps(images) if model is ours else model.eval()(images.to(dtype))
        results.append([outputs, gradients, torch.cat([x.flatten() for x in classes + sides])])
    for mine, theirs, truth in zip(*results, strict=True):
        assert relative_error(mine, truth) < 3 * relative_error(theirs, truth) < 1e-3


def test_recomputing_counts_a_batch_once():
    layer = r2mm.layers.R2GCBA3x3(2, 2)
    recomputed(layer, torch.rand(2, 8, 4, 4)).sum().backward()
    assert layer.norm.bn.num_batches_tracked == 1
