"""Train an Ultralytics model with its own trainer, and score it with our evaluator."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from r2mm.checkpoints.files import ModelCard
from r2mm.data.read import read_dataset
from r2mm.evaluation.evaluator import evaluate_detector
from r2mm.inference.detections import Detections
from r2mm.inference.predictors import Detector


def use_ultralytics(folder: Path) -> None:
    """Import it from a folder of its own, as it is never a dependency, and keep it off the network."""
    settings = Path(tempfile.mkdtemp())
    (settings / "Ultralytics").mkdir()
    (settings / "Ultralytics" / "Arial.ttf").touch()  # or it downloads one, for plots that are off
    os.environ.update(YOLO_OFFLINE="True", YOLO_AUTOINSTALL="False", YOLO_VERBOSE="False")
    os.environ.setdefault("YOLO_CONFIG_DIR", str(settings))
    sys.path.append(str(folder))


class PeerDetector(Detector):
    def _prepare(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(image[..., ::-1])

    def _predict(self, prepared: list) -> list[Detections]:
        results = self.run.predict(prepared, imgsz=self.card.input_size, conf=self.min_score, verbose=False)
        found = (result.boxes.cpu().numpy() for result in results)
        return [Detections(boxes.xyxy, boxes.conf, boxes.cls.astype(int)) for boxes in found]


def run_peer(name: str, root: Path, out: Path, size: int, epochs: int, batch: int, seed: int) -> dict:
    """``nbs=batch`` turns its accumulation off, so that it takes as many optimiser steps as we do."""
    from ultralytics import YOLO
    from ultralytics.engine.trainer import BaseTrainer

    data, folder = read_dataset(root), out.absolute() / "data"
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(data.split(split)):
            (folder / split / f"{index}.jpg").write_bytes(Path(sample.path).read_bytes())
            corners = sample.boxes.reshape(-1, 2, 2) / (sample.width, sample.height)
            rows = np.column_stack([sample.labels, corners.mean(1), corners[:, 1] - corners[:, 0]])
            np.savetxt(folder / split / f"{index}.txt", rows, "%g")
    (folder / "data.yaml").write_text(json.dumps(dict(path=str(folder), train="train", val="val", names=data.classes)))

    BaseTrainer.read_results_csv = lambda _: {}  # spares it a data-frame library
    model, start = YOLO(f"{name}.yaml"), time.monotonic()
    schedule = dict(imgsz=size, epochs=epochs, batch=batch, nbs=batch, seed=seed, deterministic=False)
    quiet = dict(project=str(out.absolute()), exist_ok=True, plots=False, val=False, amp=False, workers=1, cache=True)
    model.train(data=str(folder / "data.yaml"), pretrained=False, **schedule, **quiet)
    seconds, trained = time.monotonic() - start, YOLO(model.trainer.last)
    parameters = sum(parameter.numel() for parameter in trained.model.parameters())
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        trained.model(torch.zeros(1, 3, size, size))
    costs = dict(seconds=seconds, parameters=parameters, flops=counter.get_total_flops())
    detector = PeerDetector((ModelCard("detect", list(data.classes), {}, size), trained))
    return evaluate_detector(detector, data.split("test"), False, True) | costs
