import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

from r2mm.openmmlab.configs import load_config

MISTAKES = {
    "train sbdet_nn --data {scenes}": "did you mean sbdet_n?",
    "train sbdet_n": "--data DIR",
    "train": "--data DIR",
    "train --data {scenes} --cfg-options train_cfg.max_epochs=0": "max_epochs must be a whole number above 0",
    "train --data {scenes} --cfg-options train_cfg.val_interval=-1": "val_interval",
    "train --data {scenes} --cfg-options train_dataloader.batch_size=0": "batch_size",
    "train --data {scenes} --cfg-options train_dataloader.dataset.indices=0": "indices",
    "train --data {scenes} --cfg-options val_cfg=None": "val_cfg",
    "train --data {scenes} --cfg-options tiling.size=64": "tiling must be",
    "train --data {scenes} --cfg-options tiling.scale=0": "a scale over 0",
    "train --data {scenes} --cfg-options default_hooks.checkpoint.out_dir=there": "checkpoint.out_dir",
    "train --data {scenes} --cfg-options default_hooks.checkpoint.by_epoch=False": "checkpoint.by_epoch",
    "train --data {scenes} --cfg-options default_hooks.checkpoint.type=Mine": "checkpoint.type",
    "train --data {scenes} --cfg-options train_dataloader.dataset.ann_file=a.json": "ann_file",
    "train --data {scenes} --cfg-options train_dataloader.dataset.filter_cfg.min_size=9": "filter_cfg",
    "train --data {scenes} --cfg-options model.test_cfg.nms.type=soft_nms": "soft_nms",
    "train --data {scenes} --launcher mpi": "mpirun",
    "train --data {scenes} --bands 1,4": "band 4",
    "train --data {scenes} --load-from sbdet_n_bccd --cfg-options lr=1": "optim_wrapper.optimizer.lr?",
    "train rtmdet_r2net_n_coco --data {scenes} --cfg-options max_epochs=3": "only as a variable",
    "train retinanet_r2net_n_coco --data {scenes} --cfg-options input_size=320": "each Resize",
    "train retinanet_r2net_n_coco --data {scenes} --cfg-options tiling.scale=1": "tiling needs",
    "train retinanet_r2net_n_coco --data {scenes} --boxes oriented": "r2mm's heads",
    "train sbdet_n --data nowhere": "nowhere",
    "train sbdet_n --data {scenes} --device tpu": "tpu",
    "train sbdet_n --data {scenes} --cfg-options epochs": "KEY=VALUE",
    "train sbdet_n --data {scenes} --cfg-options model.backbone.size=xl": "'xl'",
    "train sbdet_n --data {scenes} --cfg-options model.neck.type=Nek": "Nek",
    "train sbdet_n --data {scenes} --cfg-options train_cfg.max_epoch=3": "max_epoch",
    "train sbdet_n --data {scenes} --cfg-options input_size=big": "input_size",
    "train sbdet_n --data {scenes} --resume {trained}/best.pth": "no optimiser state",
    "train sbdet_n --data {scenes} --cfg-options max_epochs=3": "train_cfg.max_epochs?",
    "train sbdet_n --data {scenes} --cfg-options optim_wrapper.optimizer.type=Adan": "Adan",
    "train sbdet_n --data {scenes} --launcher pytorch": "torchrun",
    "train sbdet_n --data {scenes} --work-dir {scenes}/run": "never written to",
    "train sbdet_n --data {scenes} --work-dir .": "your config.py",
    "train r2net_n --data {scenes}": "class folders",
    "train broken.py": "SyntaxError",
    "test {trained}/last.pth": "--data DIR",
    "test {trained}/last.pth --data {scenes} --cfg-options train_cfg.max_epochs=2": "without a config",
    "test {trained}/config.py {trained}/last.pth --cfg-options model.test_cfg.nms_pre=5": "nms_pre",
    "test {trained}/config.py {trained}/last.pth --cfg-options test_evaluator.type=Nope": "Nope",
    "test {trained}/last.pth --data {scenes} --split dev": "'dev'",
    "test r2net_n {trained}/last.pth --data {scenes}": "trained to detect",
    "test {trained}/last.pth {trained}/config.py": "config",
    "test sbdet_n_exact_bccd --data {scenes}": "'plane'",
    "predict nothing.pth {scenes}": "no such checkpoint",
    "predict broken.py {scenes}": "no checkpoint",
    "predict {trained} {scenes}": "best.pth",
    "predict {trained}/last.pth nowhere": "nowhere",
    "predict {trained}/last.pth {scenes} --runtime openvino": "r2mm export",
    "data nowhere": "nowhere",
    "data {scenes} --json --bands 1": "--out",
    "train {scenes}": "--data",
    "train --data {scenes} --cfg-options train_cfg.max_epoch=1": "'max_epoch'",
    "analyze model.onnx": "give its checkpoint",
    "analyze {scenes}": "history.json",
    "config nonsense": "no such config",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_one_line_that_names_it(command, cli, scenes, trained):
    Path("broken.py").write_text("model = dict(")
    Path("config.py").write_text("mine = True")
    Path("model.onnx").touch()
    status, _, errors = cli(*command.format(scenes=scenes, trained=trained).split())
    assert status == 1 and len(errors.splitlines()) == 1 and MISTAKES[command] in errors


@pytest.mark.parametrize("name", ["sbdet_m_coco", "faster_rcnn_r2net_n_coco"])
def test_config_writes_a_self_contained_copy_once(name, cli):
    assert name in cli("config")[1] and cli("config", name)[0] == 0
    assert "_base_" not in Path(f"{name}.py").read_text()
    assert load_config(f"./{name}.py").to_dict() == load_config(name).to_dict()
    assert cli("config", name)[0] == 1


def test_data_reports_and_draws(cli, scenes, class_folders):
    assert json.loads(cli("data", scenes, "--json")[1])["splits"]["val"]["images"] == 5
    for folder, out in ((scenes, "data"), (class_folders, "data-2")):
        assert cli("data", folder)[0] == 0
        assert {path.name for path in Path("work_dirs", out).iterdir()} == {"samples.jpg", "augmented.jpg"}


def test_data_refuses_one_image_of_other_bands_among_many(cli):
    Path("set").mkdir()
    for number in range(60):
        pixels = np.full((16, 16, 5 if number == 31 else 2), number, np.uint8)
        tifffile.imwrite(f"set/{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
        Path(f"set/{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    status, _, errors = cli("data", "set")
    assert status == 1 and "31.tif has 5 bands" in errors


@pytest.mark.parametrize(
    ("model", "exact"), [("{trained}/last.pth", False), ("r2net_n_exact", True), ("sbdet_n_exact_coco", True)]
)
def test_analyze_measures_and_draws(model, exact, cli, trained):
    assert cli("analyze", model.format(trained=trained), "--size", 96, "--out", "out")[0] == 0
    report = json.loads(Path("out/analysis.json").read_text())
    *rows, total = report["rows"]
    assert [sum(row[key] for row in rows) for key in ("parameters", "flops")] == [total["parameters"], total["flops"]]
    assert (max(row["equivariance_error"] for row in rows) < 1e-3) == exact == (not report["delta"])
    assert Path("out/feature_maps.png").exists() and Path("out/layer_cam.png").exists()


def test_analyze_plots_several_runs(cli, trained, trained_classifier):
    assert cli("analyze", trained, trained_classifier)[0] == 0 and Path("work_dirs/analysis/curves.png").exists()


def test_rotations_are_reported(cli, trained, scenes):
    assert "45°" in cli("test", trained / "last.pth", "--data", scenes, "--rotations", "--work-dir", ".")[1]
    metrics = json.loads(Path("metrics.json").read_text())
    assert (
        list(metrics["rotations"]) == ["0", "90", "180", "270", "45"]
        and metrics["rotations"]["0"]["AP"] == metrics["AP"]
    )
