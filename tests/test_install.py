"""The package away from the checkout, and without OpenMMLab."""

import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

USE_TIMM = """
import r2mm, timm, torch
model = timm.create_model("r2net_n_exact", num_classes=3).eval()
print(tuple(r2mm.fuse(model)(torch.rand(1, 3, 32, 32)).shape))
"""


def python(*arguments, path, cwd):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def no_openmmlab(tmp_path):
    for name in ("mmengine", "mmcv", "mmdet"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name}', name='{name}')")
    return tmp_path


def test_the_wheel_holds_configs_and_weights_and_runs_the_demo(root, tmp_path):
    zipfile.ZipFile(next(WheelBuilder(str(root)).build(directory=str(tmp_path), versions=["standard"]))).extractall(
        site := tmp_path / "site"
    )
    assert (site / "r2mm/configs/sbdet/sbdet_n.py").exists() and (
        site / "r2mm/weights/sbdet_n_bccd.safetensors"
    ).exists()
    short = ("input_size=32", "train_cfg.max_epochs=1", "train_dataloader.dataset.indices=8")
    done = python("-m", "r2mm", "demo", "--cfg-options", *short, path=site, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "work_dirs/demo/demo.jpg").exists() and (tmp_path / "work_dirs/demo/metrics.json").exists()


def test_classifiers_and_prediction_need_no_openmmlab_and_training_says_that_it_does(no_openmmlab, root, scenes):
    assert python("-c", USE_TIMM, path=no_openmmlab, cwd=root).stdout == "(1, 3)\n"
    predict = ("-m", "r2mm", "predict", "sbdet_n_exact_bccd", scenes / "test", "--out", no_openmmlab / "out")
    assert python(*predict, path=no_openmmlab, cwd=root).returncode == 0
    assert "[mmdet] extra" in python("-m", "r2mm", "train", "sbdet_n", path=no_openmmlab, cwd=root).stderr


def test_another_script_runs_with_r2mm_imported_first(root, tmp_path):
    (tmp_path / "train.py").write_text("import sys, timm\nif __name__ == '__main__': print(timm.is_model(sys.argv[2]))")
    assert python("-m", "r2mm.run", "train.py", "--model", "symnet_n", path=root, cwd=tmp_path).stdout == "True\n"


def test_importing_and_asking_for_help_load_no_torch(root):
    code = "import sys, r2mm.cli; r2mm.cli.build_parser(); print('torch' in sys.modules)"
    assert python("-c", code, path=root, cwd=root).stdout == "False\n"
