"""Train an Ultralytics model with its own trainer, and score it with our evaluator."""

import copy
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from r2mm import Detections, Detector
from r2mm.checkpoints.card import ModelCard
from r2mm.data.read import read_dataset
from r2mm.data.samples import LabelledImages
from r2mm.evaluation.evaluator import evaluate_detector
from r2mm.structures.boxes import OrientedBoxes, UprightBoxes
from r2mm.structures.inputs import ModelInput


def use_ultralytics(folder: Path) -> None:
    """Import it from a folder of its own, as it is never a dependency, and keep it off the network."""
    settings = Path(tempfile.mkdtemp())
    (settings / "Ultralytics").mkdir()
    (settings / "Ultralytics" / "Arial.ttf").touch()  # or it downloads one, for plots that are off
    os.environ.update(YOLO_OFFLINE="True", YOLO_AUTOINSTALL="False", YOLO_VERBOSE="False")
    os.environ.setdefault("YOLO_CONFIG_DIR", str(settings))
    sys.path.append(str(folder))


class PeerDetector(Detector):
    """Its own resizing and NMS, under COCO's protocol."""

    def __init__(self, weights: Path, data: LabelledImages, size: int) -> None:
        from ultralytics import YOLO

        card = ModelCard("detect", list(data.classes), {}, ModelInput(size), box_type=data.box_type)
        super().__init__((card, YOLO(weights)))

    def _prepare(self, view, plane) -> np.ndarray:
        return np.ascontiguousarray(view.read()[..., ::-1])

    def _predict(self, ways, by_series, prepared: list) -> list[list[Detections]]:
        settings = dict(imgsz=self.card.input.size, conf=ways[0].min_score, max_det=ways[0].limit, verbose=False)
        results = []
        for result in self.run.predict(prepared, **settings):
            found = (result.boxes if result.obb is None else result.obb).cpu().numpy()
            shapes = UprightBoxes(found.xyxy) if result.obb is None else OrientedBoxes.around(found.xyxyxyxy)
            results.append([Detections(shapes, found.cls.astype(int), found.conf)] * len(ways))
        return results


def _write_yolo(data: LabelledImages, folder: Path) -> Path:
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(data.split(split)):
            shutil.copyfile(sample.path, folder / split / f"{index}{Path(sample.path).suffix}")
            corners = (sample.corners / (sample.width, sample.height)).clip(0, 1)
            upright = np.hstack([corners.mean(1), corners[:, 2] - corners[:, 0]])
            numbers = upright if data.box_type == "upright" else corners.reshape(-1, 8)
            np.savetxt(folder / split / f"{index}.txt", np.column_stack([sample.labels, numbers]), "%g")
    (folder / "data.yaml").write_text(json.dumps(dict(path=str(folder), train="train", val="val", names=data.classes)))
    return folder / "data.yaml"


def _train(name: str, data: LabelledImages, out: Path, after_step=None, **settings) -> Path:
    """``nbs=batch`` turns its accumulation off, so that it takes an optimiser step with each batch, as we do."""
    from ultralytics import YOLO
    from ultralytics.engine.trainer import BaseTrainer

    BaseTrainer.read_results_csv = lambda _: {}  # spares it a data-frame library
    BaseTrainer.validate, BaseTrainer.final_eval = lambda _: ({}, 0.0), lambda _: None  # we score it ourselves
    model, threads = YOLO(f"{name}{'' if data.box_type == 'upright' else '-obb'}.yaml"), torch.get_num_threads()
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    if after_step:
        model.add_callback("on_train_batch_end", after_step)
    quiet = dict(project=str(out.absolute()), exist_ok=True, plots=False, val=False, amp=False, workers=1, cache=True)
    settings |= dict(nbs=settings["batch"], deterministic=False, pretrained=False, patience=0)
    model.train(data=str(_write_yolo(data, out.absolute() / "data")), **settings, **quiet)
    return model.trainer.last


def run_peer(name: str, root: Path, out: Path, size: int, epochs: int, batch: int, seed: int) -> dict:
    data, start = read_dataset(root), time.monotonic()
    detector = PeerDetector(_train(name, data, out, imgsz=size, epochs=epochs, batch=batch, seed=seed), data, size)
    seconds, network = time.monotonic() - start, detector.run.model
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, size, size))
    costs = dict(parameters=sum(p.numel() for p in network.parameters()), flops=counter.get_total_flops())
    return evaluate_detector(detector, data.split("test"), "", rotations=True).metrics | costs | dict(seconds=seconds)


def train_peer_for(name: str, data: LabelledImages, out: Path, marks: list[float], **settings) -> dict[str, float]:
    """Train for the last of the ``marks``, in CPU seconds. Gives the weights that were saved at each, and when."""
    import ultralytics.engine.trainer as trainer_module

    trainer_module.time = SimpleNamespace(time=time.process_time, sleep=time.sleep)
    saved: dict[str, float] = {}

    def after_step(trainer) -> None:
        seconds = time.process_time() - trainer.train_time_start
        if len(saved) < len(marks) and seconds >= marks[len(saved)]:
            weights = dict(model=copy.deepcopy(trainer.ema.ema), train_args=vars(trainer.args))
            torch.save(weights, out / f"mark_{len(saved)}.pt")
            saved[f"mark_{len(saved)}.pt"] = seconds
            trainer.stop |= len(saved) == len(marks)

    # Its usual three epochs of warm-up could be all of a short run.
    settings.setdefault("warmup_epochs", 50 * settings["batch"] / len(data.split("train")))
    # It picks its optimiser by the epochs, which the time then overrides. With 10 it takes its one for short runs.
    last = _train(name, data, out, after_step, time=marks[-1] / 3600, epochs=10, **settings)
    if len(saved) < len(marks):  # it has ended with a whole epoch
        saved[str(last.relative_to(out.absolute()))] = marks[-1]
    return saved
