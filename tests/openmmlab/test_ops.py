"""mmcv's ops, called through mmcv, on the stand-in for its compiled extension."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import torchvision.ops as reference
from torch.testing import assert_close

from r2mm.errors import UserError
from r2mm.openmmlab.ops_finder import install

install()
ops = pytest.importorskip("mmcv.ops")
if not import_module("mmcv._ext").__file__.endswith(".py"):
    pytest.skip("mmcv has its compiled ops", allow_module_level=True)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
GEOMETRY = dict(stride=(2, 1), padding=(1, 0), dilation=(1, 2))
ROIS = torch.tensor([[0, 1.5, 2, 11, 9], [1, -2, 0, 7, 20.5]])
TARGET = torch.tensor([0, 2, 3, 1])  # 3 is background

# For each op: its operands' shapes, the call through mmcv, and the same function in torchvision.
DIFFERENTIABLE = {
    "roi_align": (
        [(2, 3, 8, 7)],
        lambda x: ops.roi_align(x, ROIS.to(x.device), (3, 2), 0.5, 0, "avg", True),
        lambda x: reference.roi_align(x, ROIS.to(x.device), (3, 2), 0.5, 0, True),
    ),
    "deform_conv": (
        [(2, 4, 8, 7), (2, 24, 4, 5), (6, 2, 3, 2)],
        lambda *operands: ops.deform_conv2d(*operands, *GEOMETRY.values(), 2, 2),
        lambda *operands: reference.deform_conv2d(*operands, **GEOMETRY),
    ),
    "modulated_deform_conv": (
        [(2, 4, 8, 7), (2, 24, 4, 5), (2, 12, 4, 5), (6, 2, 3, 2), (6,)],
        lambda *operands: ops.modulated_deform_conv2d(*operands, *GEOMETRY.values(), 2, 2),
        lambda x, offset, mask, w, b: reference.deform_conv2d(x, offset, w, b, mask=mask, **GEOMETRY),
    ),
    "modulated_deform_conv_without_bias": (
        [(2, 4, 8, 7), (2, 12, 4, 5), (2, 6, 4, 5), (6, 4, 3, 2)],
        lambda *operands: ops.modulated_deform_conv2d(*operands, None, *GEOMETRY.values()),
        lambda x, offset, mask, w: reference.deform_conv2d(x, offset, w, mask=mask, **GEOMETRY),
    ),
    "sigmoid_focal_loss": (
        [(4, 3)],
        lambda x: ops.sigmoid_focal_loss(x, TARGET.to(x.device), 1.5, 0.3, None, "none"),
        lambda x: reference.sigmoid_focal_loss(x, torch.eye(4)[TARGET, :3].to(x), 0.3, 1.5),
    ),
}


def value_and_gradients(function, operands):
    operands = [operand.detach().requires_grad_() for operand in operands]
    value = function(*operands)
    upstream = (torch.arange(value.numel()) % 5 - 2).view(value.shape).to(value)
    return [value, *torch.autograd.grad(value, operands, upstream)]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_values_and_gradients_with_channels_last_and_autocast(op, dtype, device):
    shapes, through_mmcv, expected_function = DIFFERENTIABLE[op]
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(device, dtype) for shape in shapes]
    expected = value_and_gradients(expected_function, [x.float() for x in operands])
    operands = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in operands]
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        actual = value_and_gradients(through_mmcv, operands)
    assert_close(actual, [x.to(dtype) for x in expected], atol=1e-4, rtol=4 * torch.finfo(dtype).eps)


@on_each_device
def test_nms(device):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]], device=device)
    scores = torch.tensor([0.5, 0.9, 0.7], device=device)
    # The first two overlap by 1/3, or by 1/2 if their far edges count as pixels.
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [1, 2, 0]
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]
    assert ops.nms(boxes, scores.bfloat16(), 0.3)[1].tolist() == [1, 2]
    assert ops.nms(boxes[:0], scores[:0], 0.3)[1].tolist() == []


def test_focal_loss_weights_rows_by_class_and_survives_saturated_logits():
    logits = torch.tensor([[200.0, -200, 200]]).repeat(4, 1)
    weight = torch.tensor([2.0, 3, 4])
    loss, gradient = value_and_gradients(
        lambda x: ops.sigmoid_focal_loss(x, TARGET, 0.5, 0.25, weight, "none"), [logits]
    )
    assert loss.sum(1).tolist() == [2 * 150, 4 * 150, 300, 3 * 350]
    assert gradient.isfinite().all()


def test_an_op_without_a_stand_in_is_named_when_called():
    with pytest.raises(UserError, match="box_iou_rotated"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    with pytest.raises(UserError, match="pool_mode='max'"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(2, 1, 8, 8), ROIS)


def test_what_mmcv_and_mmengine_do_on_finding_ops_still_works():
    from mmcv.utils import collect_env
    from mmengine.model import revert_sync_batchnorm
    from mmengine.utils.dl_utils import mmcv_full_available

    assert mmcv_full_available()
    assert not isinstance(revert_sync_batchnorm(torch.nn.SyncBatchNorm(2)), torch.nn.SyncBatchNorm)
    assert "torchvision" in collect_env()["MMCV Compiler"]


def run_python(code, **environment):
    preamble = "from r2mm.openmmlab.ops_finder import install; install(); install(); import sys\n"
    command = [sys.executable, "-c", preamble + code]
    return subprocess.check_output(command, text=True, env=os.environ | environment, timeout=120).split()


def test_installing_is_light_and_yields_to_compiled_ops(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").touch()
    (tmp_path / "mmcv" / "_ext.py").write_text("nms = 'compiled'")
    code = """
print('torch' in sys.modules, 'mmcv' in sys.modules, str(sys.meta_path).count('StandIn'))
import mmcv._ext
print(mmcv._ext.nms)"""
    assert run_python(code, PYTHONPATH=str(tmp_path)) == ["False", "False", "1", "compiled"]


def test_a_spawned_worker_can_unpickle_mmdet_transforms():
    pytest.importorskip("mmdet")
    # The pickle names mmdet's class without this parent importing it, which would double the test's time.
    code = """
import multiprocessing, pkgutil
class Transform:
    def __reduce__(self):
        return pkgutil.resolve_name, ('mmdet.datasets.transforms:RandomFlip',)
multiprocessing.get_context('spawn').Process(target=print, args=[Transform()]).start()"""
    assert run_python(code)[-1].endswith("RandomFlip'>")
