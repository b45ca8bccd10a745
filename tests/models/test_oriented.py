import io
import math

import numpy as np
import pytest
import torch

from r2mm.errors import UserError
from r2mm.inference.fuse import fuse
from r2mm.inference.runtimes import onnx_session
from r2mm.layers.kernels.routes import Routes
from r2mm.models.detector import HEADS, build_detector, for_box_type
from r2mm.models.heads.boxes import cell_centers
from r2mm.models.heads.loss import detection_losses, pad_targets
from r2mm.models.heads.oriented import (
    Gaussian,
    OrientedCoder,
    OrientedOutput,
    SBDetExactOrientedHead,
    SBDetOrientedHead,
    bhattacharyya,
)
from r2mm.structures.boxes import OrientedBoxes

CODER = OrientedCoder()
BOTH = pytest.mark.parametrize("kind", [SBDetOrientedHead, SBDetExactOrientedHead])
LABELLED = torch.tensor([[20, 22, 36, 6, 0.6], [45, 42, 20, 20, -0.3]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_boxes(count):
    rows = np.random.default_rng(0).uniform((8, 8, 1, 1, -2), (56, 56, 90, 30, 2), (count, 5))
    return torch.from_numpy(OrientedBoxes(rows).values).double()


def encoded(boxes):
    """The seven numbers, at a point in the origin whose cell is 8 px."""
    x, y, w, h, angle = boxes.T
    stretch, sides = torch.polar((w / h).log() / 2, 2 * angle), torch.polar(torch.ones_like(w), 4 * angle)
    return torch.stack([x / 8, y / 8, stretch.real, stretch.imag, (w * h / 64).log() / 2, sides.real, sides.imag], 1)


def at_origin(outputs):
    return outputs.new_zeros(len(outputs), 2), outputs.new_full((len(outputs), 1), 8)


def corners(boxes):
    """As complex numbers ``(..., 4)``, in the boxes' own precision."""
    x, y, w, h, angle = torch.as_tensor(boxes)[..., None].unbind(-2)
    halves = torch.complex(w * w.new_tensor([1, 1, -1, -1]), h * h.new_tensor([1, -1, -1, 1])) / 2
    return torch.complex(x, y) + halves * torch.polar(torch.ones_like(angle), angle)


def farthest_corner(some, others):
    return (some[..., None] - others[..., None, :]).abs().amin(-1).max()


def small_head(kind):
    return kind(num_classes=2, in_channels=16, strides=(8,)), [torch.randn(1, 16, 8, 8)]


def detector(size):
    """With the norms' statistics of a batch, so that the maps do not fade away."""
    backbone = dict(type="R2Net", size=size, equivariance="strict", centered=True)
    head = dict(type="SBDetExactOrientedHead", num_classes=2)
    net = build_detector(dict(backbone=backbone, neck=dict(type="SBDetNeck"), bbox_head=head))
    for module in net.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        net(torch.rand(4, 3, 96, 96))
    return net.eval().requires_grad_(False)


def test_every_box_decodes_to_itself_and_has_no_loss():
    seams = [[9, 9, w, 10, eighth * math.pi / 4] for w in (10, 40) for eighth in range(-2, 3)]
    boxes = torch.cat([random_boxes(200), torch.tensor(seams).double()])
    outputs = encoded(boxes)
    assert farthest_corner(corners(CODER.decode(outputs, *at_origin(outputs))), corners(boxes)) < 1e-9
    assert max(loss.max() for loss in CODER.losses(outputs, boxes, *at_origin(outputs)).values()) < 0.011


def test_any_outputs_give_finite_boxes_with_the_long_side_first_and_the_angle_in_range():
    outputs = torch.cat([torch.randn(500, 7), 300 * torch.randn(500, 7), torch.randint(-1, 2, (500, 7))])
    boxes = CODER.decode(outputs.requires_grad_(), *at_origin(outputs)).detach().double()
    assert boxes.isfinite().all() and (boxes[:, 2] >= boxes[:, 3]).all() and (boxes[:, 4].abs() < math.pi / 2).all()
    sum(CODER.losses(outputs, random_boxes(1500).float(), *at_origin(outputs)).values()).sum().backward()
    assert outputs.grad.isfinite().all()


def test_the_distance_is_that_of_the_boxes_covariance_matrices():
    boxes = random_boxes(100)
    (a, b), (x, y) = encoded(boxes)[:, 2:4].T, (boxes[:50, :2] - boxes[50:, :2]).T
    stretches = torch.linalg.matrix_exp(2 * torch.stack([a, b, b, -a], 1).view(-1, 2, 2))
    p, q = (boxes[:, 2:4].prod(1)[:, None, None] * stretches / 12).chunk(2)
    mean, shift = (p + q) / 2, torch.stack([x, y], 1)
    expected = (shift * torch.linalg.solve(mean, shift)).sum(1) / 8 + (
        mean.det() / (p.det() * q.det()).sqrt()
    ).log() / 2
    outputs = encoded(boxes[:50])
    found = bhattacharyya(Gaussian.of_outputs(outputs, *at_origin(outputs)), Gaussian.of_boxes(boxes[50:]))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_the_overlap_follows_polygon_iou_for_bars_and_squares():
    boxes = torch.tensor([[0, 0, 70, 10, 0.4], [0, 0, 30, 30, 0.2]]).repeat(100, 1)
    others = boxes + torch.randn(200, 5) * torch.tensor([2, 2, 3, 1.5, 0.1])
    iou = OrientedBoxes(boxes.numpy()).iou(OrientedBoxes(others.numpy())).diagonal()
    assert np.abs(CODER.overlap(boxes, others).numpy() - iou).mean() < 0.05
    assert CODER.overlap(boxes[1], boxes[1] + torch.eye(5)[4] * math.pi / 4) == pytest.approx(0.5**0.5, abs=0.05)


@pytest.mark.parametrize("sides", [(0, 0), (2, 1), (60, 0.2)])
def test_tiny_and_thin_boxes_are_given_points(sides):
    boxes = random_boxes(200).float()[:, None]
    boxes[..., 2:4] = torch.tensor(sides)
    boxes[0, 0, [0, 1, 4]] = torch.tensor([16, 16, math.pi / 4])  # as far from every point as can be
    centers, cells = cell_centers([torch.empty(1, 1, 8, 8)], [8])
    predicted = CODER.decode(torch.randn(200, 64, 7), centers, cells)
    assigner, labels = small_head(SBDetOrientedHead)[0].assigner, torch.zeros(200, 1, dtype=torch.long)
    targets = assigner(CODER, torch.full((200, 64, 1), -9.0), predicted, centers, boxes, labels, 8).targets
    assert (targets.amax(2) > 0).all()


@BOTH
def test_a_head_learns_a_bar_and_a_square(kind):
    head, maps = small_head(kind)
    optimizer, totals = torch.optim.Adam(head.parameters(), 0.02), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100)
    for _ in range(100):
        optimizer.zero_grad()
        total = sum(head.losses(*head(maps), LABELLED[None], torch.tensor([[0, 1]])).values())
        total.backward()
        optimizer.step(), schedule.step(), totals.append(total.item())
    boxes, scores = (x[0].detach() for x in head.decode(*head(maps)))
    assert totals[-1] < totals[0] / 5
    assert farthest_corner(corners(boxes[scores.argmax(0)]), corners(LABELLED)) < 1


@BOTH
@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_parameter_gets_a_finite_gradient_in_mixed_precision(kind, count, dtype):
    head, maps = small_head(kind)
    with torch.autocast("cpu", dtype):
        losses = head.losses(*head(maps), **pad_targets([LABELLED[:count]], [torch.arange(count)]))
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert (losses["loss_box"] > 0) == (count > 0)


def test_the_loss_never_reads_a_tensors_values():
    """Meta tensors have none, so a wait for the device, or a shape that depends on the data, fails on them."""
    head, _ = small_head(SBDetExactOrientedHead)
    with torch.device("meta"):
        maps = [torch.empty(2, 2, 8, 8)], [torch.empty(2, 7, 8, 8)]
        losses = detection_losses(CODER, head.assigner, *maps, [8], torch.empty(2, 3, 5), torch.empty(2, 3).long())
    assert set(losses) == set(head.gains)


@pytest.mark.parametrize(("dtype", "pixels"), [(torch.float64, 1e-9), (torch.float32, 0.05)])
@pytest.mark.parametrize("size", ["t", "n"])
def test_corners_turn_exactly_with_the_image(size, dtype, pixels):
    net, image = detector(size).to(dtype), torch.rand(1, 3, 64, 96, dtype=dtype)
    assert net.exact and net.box_type == "oriented"
    upright, turned = (corners(net(x)[0][0]) for x in (image, image.rot90(1, (2, 3))))
    levels = torch.arange(len(upright)).split([96, 24, 6])
    order = torch.cat(
        [points.view(64 // s, -1).rot90().flatten() for points, s in zip(levels, (8, 16, 32), strict=True)]
    )
    assert farthest_corner(turned, (96 - upright[order]) * 1j) < pixels


@pytest.mark.filterwarnings("ignore")
def test_the_fused_model_agrees_in_torch_onnx_runtime_and_openvino():
    net, images, file = detector("t"), torch.rand(2, 3, 64, 96), io.BytesIO()
    fused, (boxes, scores) = fuse(net), net(images)
    assert not any(isinstance(module, OrientedOutput) for module in fused.modules())
    torch.onnx.export(fuse(net, Routes()), (images,), file, opset_version=17, dynamo=False, input_names=["images"])
    runs = [onnx_session(file.getvalue(), runtime)(images.numpy()) for runtime in ("onnxruntime", "openvino")]
    for found_boxes, found_scores in (fused(images), *runs):
        assert farthest_corner(corners(found_boxes), corners(boxes)) < 0.05
        np.testing.assert_allclose(found_scores, scores, rtol=1e-3)


@pytest.mark.parametrize("upright", [head for head in HEADS if head.BOX_TYPE == "upright"])
def test_each_upright_head_has_an_oriented_one_that_differs_only_in_its_last_layer(upright):
    name = for_box_type(upright.__name__, "oriented")
    assert for_box_type(name, "upright") == upright.__name__ and for_box_type(name, "oriented") == name
    oriented = next(head for head in HEADS if head.__name__ == name)
    before, after = (small_head(kind)[0].state_dict() for kind in (upright, oriented))
    assert before.keys() == after.keys() and oriented.exact == upright.exact
    changed = [key for key in before if before[key].shape != after[key].shape]
    assert changed == ["box_towers.0.2.weight", "box_towers.0.2.bias"]


def test_mmdets_heads_learn_only_upright_boxes():
    assert for_box_type("RetinaHead", "upright") == "RetinaHead"
    with pytest.raises(UserError, match="RetinaHead cannot learn oriented boxes"):
        for_box_type("RetinaHead", "oriented")


@BOTH
def test_it_is_a_head_of_mmdets_single_stage_detector(kind):
    from mmdet.models import SingleStageDetector
    from mmdet.structures import DetDataSample
    from mmengine import ConfigDict
    from mmengine.structures import InstanceData

    from r2mm.openmmlab.boxes import MMDetOrientedBoxes

    model = SingleStageDetector(
        backbone=dict(type="ResNet", depth=18, base_channels=8, stem_channels=8, out_indices=(1, 2, 3)),
        bbox_head=ConfigDict(type=kind.__name__, num_classes=2, in_channels=(16, 32, 64)),
        test_cfg=ConfigDict(score_thr=0, max_per_img=7),
    )
    sample = DetDataSample(metainfo=dict(img_shape=(64, 64), ori_shape=(128, 128), scale_factor=(0.5, 0.5)))
    sample.gt_instances = InstanceData(bboxes=MMDetOrientedBoxes(LABELLED), labels=torch.arange(2))
    images = torch.rand(1, 3, 64, 64)
    losses = model.loss(images, [sample])
    assert set(losses) == {"loss_angle", "loss_box", "loss_cls"} and all(loss > 0 for loss in losses.values())
    found = model.eval().predict(images, [sample])[0].pred_instances
    assert found.bboxes.shape == (7, 5)
