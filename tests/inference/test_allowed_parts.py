"""A file may name only the parts in allowed_parts.txt. This reads their source, so a new mmdet is audited too."""

import ast
import inspect
import sys
import textwrap
from functools import cache
from pathlib import Path

import mmdet
import pytest
import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine import Config

import r2mm
from r2mm.checkpoints.card import ModelCard, plain
from r2mm.errors import UserError
from r2mm.inference.loading import build_network
from r2mm.openmmlab.safe_building import ALLOWED
from r2mm.structures.inputs import ModelInput

OPENMMLAB = ("mmdet.", "mmcv.", "mmengine.")
# Calls that evaluate text, import a module, start a program, or touch a file or an address.
UNSAFE = {"eval", "exec", "compile", "__import__", "import_module", "import_modules_from_strings", "system", "Popen"}
UNSAFE |= {"open", "load", "loads", "save", "dump", "fromfile", "fromstring", "from_pretrained", "imread", "imwrite"}
UNSAFE |= {"load_checkpoint", "_load_checkpoint", "load_url", "urlopen", "download", "merge_from_file", "create_model"}
NEVER_CALLED = {"init_weights"}  # a checkpoint brings its weights
GUARDED = {("batched_nms", "eval")}  # safe_building lets only 'nms' and 'soft_nms' reach it


@cache
def calls_in(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]


def unsafe_calls(part):
    """In its methods and its bases', and in whatever those call by name within OpenMMLab."""
    waiting, seen, found = [part], set(), set()
    while waiting:
        item = inspect.unwrap(waiting.pop())
        if item in seen or not item.__module__.startswith(OPENMMLAB):
            continue
        seen.add(item)
        if inspect.isclass(item):
            members = (
                getattr(m, "__func__", getattr(m, "fget", m)) for n, m in vars(item).items() if n not in NEVER_CALLED
            )
            waiting += [
                *item.__bases__,
                *(m for m in members if inspect.isfunction(m) and m.__code__.co_filename[0] != "<"),
            ]
            continue
        for call in calls_in(item):
            name, is_method = getattr(call, "id", None) or getattr(call, "attr", None), isinstance(call, ast.Attribute)
            if name in UNSAFE and not (is_method and name in ("eval", "compile")):
                found.add((item.__name__, name))
            target = None if is_method else vars(sys.modules[item.__module__]).get(name)
            if inspect.isfunction(target) or (inspect.isclass(target) and issubclass(target, torch.nn.Module)):
                waiting.append(target)
    return found - GUARDED


def registered(name):
    return MODELS.get(name) or TASK_UTILS.get(name)


def test_no_allowed_part_evaluates_text_or_opens_a_file():
    parts = {name: part for name in sorted(ALLOWED) if (part := registered(name))}
    assert len(parts) > 300
    assert {name: found for name, part in parts.items() if (found := unsafe_calls(part))} == {}


@pytest.mark.parametrize("name", ["KnowledgeDistillationSingleStageDetector", "LAD", "BertModel"])
def test_the_audit_finds_the_parts_that_do(name):
    assert unsafe_calls(registered(name)) and name not in ALLOWED


STOCK = Path(mmdet.__file__).parent / ".mim" / "configs"
COMMON = """faster_rcnn/faster-rcnn_r50_fpn_1x_coco mask_rcnn/mask-rcnn_r50_fpn_1x_coco ssd/ssd300_coco
cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco retinanet/retinanet_r18_fpn_1x_coco fcos/fcos_r50-caffe_fpn_gn-head_1x_coco
atss/atss_r18_fpn_8xb8-amp-lsj-200e_coco gfl/gfl_r50_fpn_1x_coco yolo/yolov3_mobilenetv2_8xb24-320-300e_coco
yolox/yolox_tiny_8xb8-300e_coco rtmdet/rtmdet_tiny_8xb32-300e_coco rtmdet/rtmdet-ins_tiny_8xb32-300e_coco
centernet/centernet_r18_8xb16-crop512-140e_coco detr/detr_r18_8xb2-500e_coco dino/dino-4scale_r50_8xb2-12e_coco
swin/retinanet_swin-t-p4-w7_fpn_1x_coco sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco yolof/yolof_r50-c5_8xb8-1x_coco"""


def stock_card(name):
    return ModelCard(
        "detect", list(map(str, range(80))), plain(Config.fromfile(STOCK / f"{name}.py").model), ModelInput(64)
    )


@pytest.mark.parametrize("name", COMMON.split())
def test_mmdets_common_detectors_are_built_from_a_file(name):
    card = stock_card(name)
    with torch.device("cpu" if "swin" in name else "meta"):
        assert type(build_network(card, name)).__name__ == card.model["type"]


def test_a_stock_detectors_checkpoint_predicts(tmp_path, scenes):
    card = stock_card("rtmdet/rtmdet_tiny_8xb32-300e_coco")
    state = build_network(card, "").state_dict()
    for level in range(3):
        state[f"bbox_head.rtm_reg.{level}.bias"].fill_(1)  # or the boxes have no area
    torch.save({"r2mm": card.to_plain(), "state_dict": state}, tmp_path / "stock.pth")
    (found,) = r2mm.Detector(tmp_path / "stock.pth", "cpu", scale=1)(scenes / "test/test_0000.jpg")
    assert len(found) and found.boxes.min() >= 0 and found.boxes.max() <= 96


@pytest.mark.parametrize("key", ["nms", "nms_cfg"])
def test_an_nms_is_never_another_name(key):
    card = stock_card("retinanet/retinanet_r18_fpn_1x_coco")
    card.model["test_cfg"][key] = dict(type="print")
    with pytest.raises(UserError, match="asks for 'print'"):
        build_network(card, "the file")
