"""What a config says of a detector is obeyed, in training, prediction and exports alike, or refused by name."""

import copy
import pickle

import numpy as np
import pytest
import timm
import torch
from mmdet.models import DetTTAModel
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import ConfigDict, DefaultScope
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData

import r2mm
from r2mm.errors import UserError
from r2mm.evaluation.analysis.equivariance import fit_norms
from r2mm.models.detector import build_detector
from r2mm.openmmlab.detector import collate_boxes

EXACT = dict(type="R2Net", size="t", equivariance="strict", centered=True)
IMAGENET = dict(mean=[123.7, 116.3, 103.5], std=[58.4, 57.1, 57.4])
TIMM = dict(backbone=dict(type="TimmBackbone", name="mobilenetv4_conv_small_050"), neck=dict(type="YOLOv8Neck"))
BOXES, LABELS = torch.tensor([[8.0, 10, 40, 50], [30, 4, 60, 30]]), torch.tensor([0, 1])


@pytest.fixture(autouse=True)
def in_mmdet():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


def config(head=(), **changes):
    head = dict(type="SBDetHead" if "neck" in changes else "SBDetExactHead", num_classes=2) | dict(head)
    return dict(type="SBDet", backbone=EXACT, neck=dict(type="SBDetNeck"), bbox_head=head) | changes


def trainable(cfg):
    torch.manual_seed(0)
    return MODELS.build(ConfigDict(copy.deepcopy(cfg)))


def pixels(bands=3):
    """As a pipeline gives them: bytes, and BGR where there are three bands."""
    return torch.randint(256, (2, bands, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def mmdet_batch(images):
    meta = dict(img_shape=(64, 64), ori_shape=(64, 64), scale_factor=(1.0, 1.0))
    truth = InstanceData(bboxes=BOXES, labels=LABELS)
    return dict(inputs=list(images), data_samples=[DetDataSample(gt_instances=truth, metainfo=meta) for _ in images])


def our_batch(images):
    return collate_boxes([dict(image=image.permute(1, 2, 0), boxes=BOXES, labels=LABELS) for image in images])


def losses(model, batch=mmdet_batch, bands=3):
    found = model(**model.data_preprocessor(batch(pixels(bands)), True), mode="loss")
    return {name: value.item() for name, value in found.items()}


def backbone_input(model, run):
    seen = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    run(model)
    return seen[0]


def scaled(images, mean, std):
    return (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


FIVE = dict(mean=[10.0, 20, 30, 40, 50], std=[5.0, 6, 7, 8, 9])
NORMALISATIONS = {
    "default": ({}, lambda bgr: bgr.flip(1) / 255),
    "mmdet's": (
        dict(data_preprocessor=dict(type="DetDataPreprocessor", bgr_to_rgb=True, **IMAGENET)),
        lambda bgr: scaled(bgr.flip(1), **IMAGENET),
    ),
    "left in BGR": (dict(data_preprocessor=IMAGENET), lambda bgr: scaled(bgr, **IMAGENET)),
    "five bands": (dict(data_preprocessor=FIVE, backbone=EXACT | dict(in_channels=5)), lambda x: scaled(x, **FIVE)),
    "timm's own": (TIMM, lambda bgr: bgr.flip(1) / 127.5 - 1),
    "timm's, overruled": (TIMM | dict(data_preprocessor=IMAGENET), lambda bgr: scaled(bgr, **IMAGENET)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", NORMALISATIONS)
def test_training_prediction_and_an_export_normalise_as_the_config_says(name):
    changes, normalise = NORMALISATIONS[name]
    cfg, bands = config(**changes), 5 if name == "five bands" else 3
    expected, images = normalise(pixels(bands)), (pixels().flip(1) if bands == 3 else pixels(bands)) / 255
    for batch in (mmdet_batch, our_batch):
        seen = backbone_input(trainable(cfg), lambda model: losses(model, batch, bands))  # noqa: B023
        torch.testing.assert_close(seen, expected)
    network = fit_norms(build_detector(cfg), images)
    traced = torch.jit.trace(r2mm.fuse(network), images.flip(3), check_trace=False)
    direct = network.bbox_head.decode(*network.bbox_head(network.neck(network.backbone(expected))))
    for found in (network(images), traced(images)):
        torch.testing.assert_close(found, direct, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "exact"),
    [
        ({}, True),
        (dict(backbone=dict(type="R2Net", size="t")), False),
        (dict(backbone=EXACT | dict(centered=False)), False),
        (dict(neck=dict(type="SBDetNeck", equivariance="relaxed"), head=dict(type="SBDetExactHead")), False),
        (dict(head=dict(type="SBDetHead")), False),
        (dict(head=dict(type="SBDetExactOrientedHead")), True),
    ],
)
def test_exactness_comes_from_the_parts_and_is_true(changes, exact):
    torch.manual_seed(0)
    images = pixels().double() / 255
    network = fit_norms(build_detector(config(**changes)).double(), images)
    upright, turned = (network(x)[1].sort(1)[0] for x in (images, images.rot90(1, (2, 3))))
    assert network.exact == trainable(config(**changes)).exact == exact == bool((upright - turned).abs().max() < 1e-10)


def test_out_indices_in_any_order_give_the_finest_map_first_as_in_mmdets_resnet():
    for backbone in (dict(type="ResNet", depth=18), EXACT):
        maps = MODELS.build(backbone | dict(out_indices=(3, 2, 1)))(pixels() / 255)
        assert [x.shape[2] for x in maps] == [8, 4, 2]


@pytest.mark.parametrize("name", ["r2net_t_exact", "symnet_n"])
def test_timms_output_stride(name):
    assert timm.create_model(name, features_only=True, output_stride=32).feature_info.reduction()[-1] == 32
    with pytest.raises(UserError, match="output_stride must be 32"):
        timm.create_model(name, output_stride=16)


def test_loss_gains_and_the_assigner_are_obeyed():
    usual = losses(trainable(config()))
    gained = losses(trainable(config(dict(loss_cls=dict(loss_weight=1.5), loss_dfl=dict(loss_weight=0)))))
    assert gained == pytest.approx(usual | dict(loss_cls=3 * usual["loss_cls"], loss_dfl=0))
    one_point = dict(train_cfg=dict(assigner=dict(topk=1)))
    of_model, of_head = losses(trainable(config(**one_point))), losses(trainable(config(one_point)))
    assert of_model == of_head and of_model["loss_cls"] != pytest.approx(usual["loss_cls"], rel=0.01)


def test_test_cfg_is_obeyed():
    def count(**settings):
        model = trainable(config(test_cfg=dict(score_thr=0.0) | settings)).eval()
        return len(model.test_step(mmdet_batch(pixels()))[0].pred_instances)

    assert count(max_per_img=3, nms=dict(iou_threshold=1.0)) == 3 and count(score_thr=0.9) == 0
    assert count(nms=dict(iou_threshold=0.1)) < count(nms=dict(type="nms", iou_threshold=1.0)) == 2 * 84


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(test_cfg=dict(nms=dict(type="soft_nms"))), "nms.type"),
        (dict(test_cfg=dict(nms_pre=1000)), "nms_pre"),
        (dict(train_cfg=dict(assigner=dict(type="ATSSAssigner"))), "assigner.type"),
        (dict(train_cfg=dict(pos_weight=-1)), "pos_weight"),
        (dict(train_cfg=dict(assigner=dict(topk=3)), head=dict(train_cfg=dict(assigner=dict(topk=4)))), "differ"),
        (dict(head=dict(loss_cls=dict(type="FocalLoss", loss_weight=1.0))), "loss_cls.type"),
        (dict(head=dict(loss_bbox=dict(loss_weight=1.0))), "loss_bbox"),
        (dict(head=dict(strides=(4, 8, 16))), "strides"),
        (dict(data_preprocessor=dict(mean=[1, 2, 3])), "both a mean and a std"),
        (dict(data_preprocessor=FIVE), "5 values"),
        (dict(data_preprocessor=dict(pad_mask=True)), "pad_mask"),
        (dict(backbone=EXACT | dict(in_channels=17)), "in_channels"),
        (dict(backbone=TIMM["backbone"]), "use YOLOv8Neck or an FPN"),
        (TIMM | dict(backbone=dict(type="TimmBackbone", name="hf-hub:some/model")), "timm.list_models"),
        (TIMM | dict(backbone=TIMM["backbone"] | dict(checkpoint_path="weights.pth")), "checkpoint_path"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(changes, named):
    for build in (build_detector, trainable):
        with pytest.raises(UserError, match=named):
            build(config(**changes))


@pytest.mark.parametrize("bands", [1, 2, 16])
@pytest.mark.parametrize("parts", [{}, TIMM, TIMM | dict(backbone=dict(type="YOLOv8Backbone", equivariance="none"))])
def test_every_backbone_takes_any_bands(parts, bands):
    cfg = config(**parts)
    model = trainable(cfg | dict(backbone=cfg["backbone"] | dict(in_channels=bands)))
    assert losses(model, bands=bands) == pytest.approx(losses(model, our_batch, bands), rel=1e-3)
    with pytest.raises(UserError, match=f"have 3 bands, but the backbone's in_channels is {bands}"):
        losses(model)


def test_timms_weights_are_fetched_when_training_starts_and_never_for_a_checkpoint(monkeypatch):
    cfg = config(
        **TIMM | dict(backbone=dict(type="TimmBackbone", name="r2net_n.mnist", pretrained=True, in_channels=1))
    )
    fetched, create = [], timm.create_model

    def spy(name, pretrained, **options):
        fetched.append(pretrained)
        return create(name, pretrained, **options)

    monkeypatch.setattr(timm, "create_model", spy)
    build_detector(cfg)
    model = trainable(cfg)
    assert fetched == [False, False]
    model.init_weights()
    assert torch.equal(model.backbone.net.stem.conv.weight, create("r2net_n.mnist", True).stem.conv.weight)


@pytest.mark.parametrize("head", ["SBDetHead", "SBDetExactHead"])
def test_our_heads_in_mmdets_single_stage_detector(head):
    ours = trainable(config(dict(type=head), test_cfg=dict(score_thr=0.0)))
    theirs = trainable(
        dict(
            type="SingleStageDetector",
            data_preprocessor=dict(type="DetDataPreprocessor", mean=[0] * 3, std=[255] * 3, bgr_to_rgb=True),
            backbone=EXACT | dict(out_indices=(1, 2, 3)),
            neck=EXACT | dict(type="SBDetNeck"),
            bbox_head=dict(type=head, num_classes=2, in_channels=ours.neck.out_channels, light=True),
            test_cfg=dict(score_thr=0.0),
        )
    )
    theirs = pickle.loads(pickle.dumps(theirs))
    theirs.load_state_dict(ours.state_dict())
    assert losses(theirs) == pytest.approx(losses(ours), rel=1e-4)
    expected, found = (model.eval().test_step(mmdet_batch(pixels()))[0].pred_instances for model in (ours, theirs))
    assert len(found) > 0
    torch.testing.assert_close(found.scores, expected.scores)


def bright_box(image):
    rows, columns = np.nonzero(np.asarray(image) > 200)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def wide_scene():
    """Letterboxed to 96 px, it has 14 px above it and 15 below."""
    image = np.zeros((70, 192, 3), np.uint8)
    image[10:30, 20:80] = 255
    return dict(img=image, img_shape=(70, 192), ori_shape=(70, 192), img_id=0, img_path="")


def test_letterbox_moves_the_labels_with_the_pixels():
    for boxes in (np.float32([[20, 10, 80, 30]]), HorizontalBoxes([[20.0, 10, 80, 30]])):
        moved = TRANSFORMS.build(dict(type="Letterbox", size=96))(wide_scene() | dict(gt_bboxes=boxes))
        assert type(moved["gt_bboxes"]) is type(boxes) and moved["margin"] == (0, 14)
        assert getattr(moved["gt_bboxes"], "tensor", moved["gt_bboxes"]).tolist() == [bright_box(moved["img"][..., 0])]


@pytest.mark.parametrize("direction", ["horizontal", "vertical", "diagonal"])
def test_mmdets_tta_gives_the_true_box_from_each_view(direction, monkeypatch):
    kept = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")  # by its test.py
    flips = [dict(type="RandomFlip", prob=prob, direction=direction) for prob in (1.0, 0.0)]
    views = TRANSFORMS.build(dict(type="TestTimeAug", transforms=[flips, [dict(type="PackDetInputs", meta_keys=kept)]]))
    sample = pickle.loads(pickle.dumps(views(TRANSFORMS.build(dict(type="Letterbox", size=96))(wide_scene()))))
    model, seen = trainable(config()).eval(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(bright_box(255 * inputs[0][0, 0])))
    monkeypatch.setattr(model.bbox_head, "decode", lambda *_: (torch.tensor([[seen[-1]]]).float(), torch.ones(1, 1, 1)))
    merging = DetTTAModel(module=model, tta_cfg=ConfigDict(nms=dict(type="nms", iou_threshold=1.0), max_per_img=9))
    (result,) = merging.test_step(pseudo_collate([sample]))
    torch.testing.assert_close(result.pred_instances.bboxes, torch.tensor([[20.0, 10, 80, 30]] * 2))
