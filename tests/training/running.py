"""What the tests of runs share."""

import json
import shutil
from pathlib import Path

import torch
from mmengine.hooks import Hook

# The small detector, on few pixels
QUICK = {"input_size": 64, "tiling": None, "train_cfg.max_epochs": 1, "train_dataloader.batch_size": 4}


class At(Hook):
    """Calls a function before one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.step:
            self.action(runner)


def interrupt(_):
    raise KeyboardInterrupt


def weights(run, name="last.pth", key="state_dict"):
    return torch.load(Path(run) / name, weights_only=True)[key]


def history_of(run):
    return json.loads((Path(run) / "history.json").read_text())


def contents(run):
    return {path.name: path.read_bytes() for path in Path(run).iterdir() if path.suffix in (".pth", ".py", ".txt")}


def flags(options):
    return ["--device", "cpu", "--cfg-options", *(f"{key}={value}" for key, value in options.items())]


def edited(scenes, folder, change):
    """A copy of COCO data, after ``change`` has had each of its files' contents."""
    shutil.copytree(scenes, folder)
    for path in folder.rglob("annotations.json"):
        change(data := json.loads(path.read_text()))
        path.write_text(json.dumps(data))
    return folder


def renamed(scenes, folder, *names):
    categories = [dict(id=i, name=name) for i, name in enumerate(names, 1)]
    return edited(scenes, folder, lambda data: data.update(categories=categories))
