import copy
import json

import pytest
import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.hooks import Hook

import r2mm
from r2mm.checkpoints.files import read_checkpoint
from r2mm.errors import UserError
from r2mm.openmmlab.configs import LOADERS, dicts_in, load_config
from r2mm.workflows.training import build_runner

NARROW_HEAD = dict(in_channels=64, feat_channels=64, stacked_convs=1, anchor_generator=dict(octave_base_scale=2))


def backbone(**options):
    return MODELS.build(dict(type="R2Net", **options))


def small_copy(name, folder):
    """The packaged config, on 64 px images and with few proposals."""
    cfg = load_config(f"{name}_r2net_n_coco")
    for part in dicts_in([cfg.model, *map(cfg.get, LOADERS)]):
        part.update(
            {key: (64, 64) for key in ("scale", "img_scale", "crop_size", "size") if isinstance(part.get(key), tuple)}
        )
        part.update({key: 16 for key in ("num", "max_per_img") if key in part})
        part.update({"score_thr": 0.0} if "score_thr" in part else {})
    if name == "retinanet":
        cfg.merge_from_dict({"model.neck.out_channels": 64, "model.bbox_head": NARROW_HEAD})
    cfg.dump(folder / "small.py")
    return folder / "small.py"


@pytest.fixture(scope="module")
def with_masks(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    data = json.loads((scenes / "val" / "annotations.json").read_text())
    for box in data["annotations"]:
        x, y, w, h = box["bbox"]
        box["segmentation"] = [[x, y, x + w, y, x + w, y + h]]
    for image in data["images"]:
        (folder / image["file_name"]).write_bytes((scenes / "val" / image["file_name"]).read_bytes())
    (folder / "annotations.json").write_text(json.dumps(data))
    return folder


@pytest.mark.parametrize("name", ["faster_rcnn", "mask_rcnn", "retinanet", "rtmdet"])
@pytest.mark.filterwarnings("ignore:an image may have more")
def test_each_detector_trains_scores_and_predicts(name, tiny_run, with_masks, scenes, tmp_path):
    run = tiny_run(small_copy(name, tmp_path), with_masks, randomness=dict(seed=0))
    detector = r2mm.Detector(run / "last.pth", "cpu", min_score=0.0, iou=1.0)
    (found,) = detector(scenes / "test" / "test_0000.jpg")
    assert len(found) > 16  # the config's limit is lifted
    assert found.boxes.max() <= 96 and detector.classes == ("plane", "boat", "star")
    metrics = r2mm.test(run / "last.pth", config=run / "config.py", device="cpu")
    assert metrics["AP"] == json.loads((run / "history.json").read_text())[-1]["AP"] and metrics["images"] == 1
    assert ("coco/segm_mAP" in metrics) == (name == "mask_rcnn")


def test_masks_that_the_data_lacks_are_named(tiny_runner, tmp_path):
    with pytest.raises(UserError, match="trains on masks"):
        tiny_runner(small_copy("mask_rcnn", tmp_path))


def stock_copy(folder, images, **changes):
    """RetinaNet on mmdet's own data set and batch sampler, with no seed."""
    cfg = Config.fromfile(str(small_copy("retinanet", folder)))
    files = dict(data_root=str(images), ann_file="annotations.json", data_prefix=dict(img=""))
    for loader in LOADERS:
        cfg[loader].dataset.update(files, metainfo=dict(classes=("plane", "boat", "star")))
    cfg.val_evaluator.ann_file = cfg.test_evaluator.ann_file = str(images / "annotations.json")
    cfg.merge_from_dict({"model.bbox_head.num_classes": 3, **changes})
    cfg.dump(folder / "stock.py")
    return folder / "stock.py"


def test_a_config_with_mmdets_own_data_set_runs_as_it_is(tiny_run, scenes, tmp_path):
    run = tiny_run(stock_copy(tmp_path, scenes / "val"), None)
    metrics = r2mm.test(run / "best.pth", config=run / "config.py", device="cpu")
    assert metrics["AP"] == metrics["coco/bbox_mAP"]
    with pytest.raises(UserError, match="other images or labels"):
        tiny_run(stock_copy(tmp_path, scenes / "test"), None, run, resume=True)


class Stop(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_a_stock_config_resumes_to_the_same_weights(loop, scenes, tmp_path):
    options = {"train_dataloader.batch_size": 2, "train_dataloader.num_workers": 0, "train_cfg.max_epochs": 2}
    options |= {"optim_wrapper.accumulative_counts": 2}
    changes = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)
    if loop == "steps":
        del options["train_cfg.max_epochs"]
        changes |= {"train_cfg": dict(_delete_=True, type="IterBasedTrainLoop", max_iters=6)}
        changes |= {"train_dataloader.sampler.type": "InfiniteSampler", "default_hooks.checkpoint.interval": 2}
    config = stock_copy(tmp_path, scenes / "val", **changes)
    runner = build_runner(config, None, tmp_path / "broken", options=options, device="cpu")
    assert runner.cfg.train_dataloader.batch_sampler and "seed" not in runner.cfg.get("randomness", {})
    runner.register_hook(Stop())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    runs = (
        r2mm.train(config, None, tmp_path / "broken", resume=True, cfg_options=options, device="cpu"),
        r2mm.train(
            config, None, tmp_path / "whole", cfg_options=options | {"randomness.seed": runner.seed}, device="cpu"
        ),
    )
    torch.testing.assert_close(*(read_checkpoint(run / "last.pth")["state_dict"] for run in runs), rtol=0, atol=0)


def test_a_stock_detector_scores_in_test_as_in_validation_and_obeys_its_test_cfg(tiny_run, scenes, tmp_path):
    run = tiny_run(
        small_copy("retinanet", tmp_path),
        train_cfg__max_epochs=6,
        optim_wrapper__optimizer__lr=0.002,
        model__test_cfg__max_per_img=100,
    )

    def scores(config=None, **options):
        return r2mm.test(run / "last.pth", scenes, config=config, split="val", cfg_options=options, device="cpu")

    validated = json.loads((run / "history.json").read_text())[-1]["AP"]
    assert scores()["AP"] == scores(run / "config.py")["AP"] == validated > 0
    assert scores(run / "config.py", **{"model.test_cfg.nms_pre": 1})["AP"] != validated
    assert scores(**{"model.test_cfg.score_thr": 0.999})["AP"] == 0
    assert scores(tmp_path / "small.py")["coco/bbox_mAP"] == pytest.approx(
        scores(tmp_path / "small.py")["AP"], abs=1e-3
    )


def test_a_resnet_with_fpn_under_our_head(tiny_run, scenes):
    run = tiny_run(
        model__backbone=dict(_delete_=True, type="ResNet", depth=18, out_indices=(1, 2, 3)),
        model__neck=dict(type="FPN", in_channels=[128, 256, 512], out_channels=32, num_outs=3),
        model__bbox_head__in_channels=32,
    )
    (found,) = r2mm.Detector(run / "last.pth", "cpu", min_score=0.0)(scenes / "test" / "test_0000.jpg")
    assert len(found) > 10


def test_a_neck_of_other_widths_is_named(tiny_runner, tmp_path):
    with pytest.raises(UserError, match=r"backbone gives \[128, 256, 512, 512\]"):
        tiny_runner(small_copy("retinanet", tmp_path), model__neck__in_channels=[256, 512, 1024, 2048])


def test_the_backbone_gives_plain_maps_and_states_their_channels():
    model = backbone(out_indices=(0, 2))
    maps = model(torch.rand(2, 3, 64, 96))
    assert [x.shape for x in maps] == [(2, 128, 16, 24), (2, 512, 4, 6)] and model.out_channels == [128, 512]
    sum(x.sum() for x in maps).backward()
    assert all(x.is_contiguous() for x in maps)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_frozen_stages_and_norm_eval():
    model = backbone(frozen_stages=1).train()
    assert not any(p.requires_grad for p in model.stages[0].parameters()) and not model.stem.norm.bn.training
    assert all(p.requires_grad for p in model.stages[1].parameters()) and model.stages[1][0].norm.bn.training
    assert not backbone(norm_eval=True).train().stages[3][0].norm.bn.training
    model.init_weights()
    with pytest.raises(UserError, match="freeze random weights"):
        model(torch.rand(2, 3, 32, 32))


def test_sync_batch_norm_replaces_every_norm_and_changes_nothing():
    model, images = backbone().double(), torch.rand(2, 3, 64, 64, dtype=torch.float64)  # their kernels round apart
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert not any(type(module) is torch.nn.BatchNorm2d for module in synced.modules())
    torch.testing.assert_close(synced(images), model(images))


def test_classifiers_and_detectors_load_as_backbones(trained, trained_classifier):
    for run, prefix in ((trained, "backbone."), (trained_classifier, "")):
        model = backbone(frozen_stages=0, init_cfg=dict(type="Pretrained", checkpoint=str(run / "last.pth")))
        model.init_weights()
        model(torch.rand(2, 3, 32, 32))
        stored = read_checkpoint(run / "last.pth")["state_dict"]
        assert all(torch.equal(p, stored[prefix + name]) for name, p in model.named_parameters())
    with pytest.raises(UserError, match="another architecture"):
        backbone(size="s", init_cfg=dict(type="Pretrained", checkpoint=str(trained / "last.pth"))).init_weights()
