"""R2Net in a user's own mmdet config, with nothing else of r2mm. tools/try_stacks.sh runs this on each stack."""

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine import Config, init_default_scope
from mmengine.optim import OptimWrapper

CONFIG = """
_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["r2mm"])
model = dict(backbone=dict({}), neck=dict(in_channels=[128, 256, 512, 512]))
"""


def build(tmp_path, backbone):
    (tmp_path / "mine.py").write_text(CONFIG.format(backbone))
    init_default_scope("mmdet")
    return MODELS.build(Config.fromfile(str(tmp_path / "mine.py")).model)


def test_it_trains_a_step_and_predicts(tmp_path):
    model = build(tmp_path, "_delete_=True, type='R2Net', size='n'")
    model.init_weights()
    before = model.backbone.stem.conv.weight.clone()
    losses = model.train_step(
        demo_mm_inputs(2, [[3, 64, 64]] * 2), OptimWrapper(torch.optim.SGD(model.parameters(), 0.001))
    )
    assert losses["loss"].isfinite() and not torch.equal(model.backbone.stem.conv.weight, before)
    model.roi_head.test_cfg.score_thr = 0
    with torch.no_grad():
        (result,) = model.eval().test_step(demo_mm_inputs(1, [[3, 64, 64]]))
    assert result.pred_instances.bboxes.shape == (100, 4)


def test_resnets_arguments_left_behind_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"depth.*_delete_=True"):
        build(tmp_path, "type='R2Net'")


def test_resnets_weights_left_behind_are_named(tmp_path):
    weights = "init_cfg=dict(type='Pretrained', checkpoint='torchvision://resnet50')"
    with pytest.raises(ValueError, match="torchvision://resnet50 is not R2Net's weights"):
        build(tmp_path, f"_delete_=True, type='R2Net', {weights}")
