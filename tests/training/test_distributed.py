"""Two gloo processes, through the scripts that users call."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import r2mm

HOOK = """
import os, torch
from mmengine import HOOKS
from mmengine.hooks import Hook

@HOOKS.register_module()
class Witness(Hook):
    seen = []
    def before_train_iter(self, runner, **_):
        if runner.rank == 1 and runner.iter == 1 and os.environ.get("DIE"):
            os._exit(9)
    def after_val_iter(self, runner, outputs, **_):
        self.seen += [sample.sample_idx for sample in outputs]
    def after_train(self, runner):
        torch.save([dict(runner.model.named_parameters()), self.seen], f"{runner.work_dir}/rank{runner.rank}.pt")
"""
CONFIG = """
_base_ = {base!r}
custom_imports = dict(imports=["r2mm", "witness"])
default_hooks = dict(witness=dict(type="Witness"))
input_size, tiling = 32, None
train_cfg = dict(max_epochs=1)
train_dataloader = dict(batch_size=2)
"""


@pytest.fixture
def launch(root, tmp_path):
    (tmp_path / "witness.py").write_text(HOOK)
    (tmp_path / "two.py").write_text(CONFIG.format(base=str(root / "configs/sbdet/sbdet_t_exact.py")))

    def run(script, *arguments, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        env = os.environ | dict(PORT=str(port), PYTHON=sys.executable, **variables)
        env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(root), os.environ.get("PYTHONPATH", "")])
        command = ["bash", root / "tools" / script, *arguments, "--device", "cpu", "--work-dir", tmp_path / "run"]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run


def test_both_end_with_the_same_weights_and_score_each_image_once(launch, scenes, tmp_path):
    done = launch("dist_train.sh", "two.py", "2", "--data", scenes)
    assert done.returncode == 0, done.stderr
    (first, seen), (second, others) = (torch.load(tmp_path / f"run/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert sorted(seen + others) == [0, 1, 2, 3, 4] and "on 5 images" in done.stdout


def test_two_processes_score_as_one_does(launch, trained, tmp_path):
    done = launch("dist_test.sh", trained / "config.py", trained / "last.pth", "2")
    assert done.returncode == 0, done.stderr
    alone = r2mm.test(trained / "last.pth", config=trained / "config.py", work_dir=tmp_path, device="cpu")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["AP"] == pytest.approx(alone["AP"], abs=1e-4)


def test_if_one_dies_the_other_exits(launch, scenes, tmp_path):
    done = launch("dist_train.sh", "two.py", "2", "--data", scenes, DIE="1")
    assert done.returncode != 0 and "exitcode  : 9" in done.stderr and not (tmp_path / "run/last.pth").exists()
