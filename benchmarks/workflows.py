"""What users wait for: an epoch, the mosaic pipeline, scoring, and whole commands."""

import contextlib
import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine import init_default_scope

from benchmarks.networks import Row, train_step
from benchmarks.timing import interleaved
from r2mm.data.samples import Sample
from r2mm.data.scenes import write_scenes
from r2mm.evaluation.scoring import coco_scores
from r2mm.inference.detections import Detections
from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import sbdet
from r2mm.structures.boxes import UprightBoxes
from r2mm.workflows.training import build_runner

SCRATCH = tempfile.TemporaryDirectory()


@cache
def _folder(data: Path | None) -> Path:
    if data is None:
        write_scenes(data := Path(SCRATCH.name) / "scenes", {"train": 200, "val": 20, "test": 72}, 640)
    return data


@cache
def _runner(data: Path | None, device: torch.device):
    """After one short epoch of BCCD's config, or on a GPU of the same at 32 × 640²."""
    options = {"train_cfg.max_epochs": 1, "log_level": "ERROR"}
    if device.type == "cuda":
        options |= {"input_size": 640, "train_dataloader.batch_size": 32, "default_hooks.logger.interval": 50}
    work_dir = Path(SCRATCH.name) / "run"
    runner = build_runner("sbdet_n_bccd", _folder(data), work_dir, options=options, device=str(device))
    runner.train()
    return runner


def epoch(data: Path | None, device: torch.device, rounds: int) -> Iterator[Row]:
    """With loading, assignment, loss, optimiser, EMA and checkpoint, against the network's bare steps."""
    runner = _runner(data, device)
    loader, size, count = runner.train_dataloader, runner.cfg.input_size, len(runner.train_dataloader.dataset)
    runner.train_loop._max_epochs = 1000  # keeps the mosaic on
    network, half = sbdet("n", len(runner.card.classes)).to(device), runner.optim_wrapper.dtype != torch.float32
    if device.type == "cuda":
        network.replay = GraphReplay(network, "maps")
    images = torch.rand(loader.batch_size, 3, size, size, device=device)

    def bare() -> None:
        for first in range(0, count, loader.batch_size):
            train_step(network, images[: count - first], half)

    on_gpu = device.type == "cuda"
    train_step(network, images, half)
    seconds = interleaved({"bare steps": bare, "r2mm": runner.train_loop.run_epoch}, 1, int(on_gpu))
    yield f"an epoch of {count} images at {size} px (s)", seconds
    yield "  its images a second", {"tools/train.py": count / seconds["r2mm"]}


def mosaic(data: Path | None, device: torch.device, rounds: int) -> Iterator[Row]:
    """Mosaic, affine, HSV and flip at 640 px, on one core."""
    init_default_scope("mmdet")
    cv2.setNumThreads(0)
    folder = dict(type="DetectionFolder", data_root=str(_folder(data)), split="train")
    ours = [dict(type="FastMosaic", size=640), dict(type="ScaleHSV"), dict(type="Reorient"), dict(type="PackBoxes")]
    load = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
    rest = [dict(type="RandomAffine", max_rotate_degree=0, max_shear_degree=0, border=(-320, -320))]
    rest += [dict(type="YOLOXHSVRandomAug"), dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")]
    mixed = dict(
        type="MultiImageMixDataset", dataset=dict(folder, pipeline=load), pipeline=[dict(type="Mosaic"), *rest]
    )
    datasets = {
        "Mosaic": DATASETS.build(mixed),
        "CachedMosaic": DATASETS.build(dict(folder, pipeline=[*load, dict(type="CachedMosaic"), *rest])),
        "r2mm": DATASETS.build(dict(folder, pipeline=ours)),
        "r2mm, no cache": DATASETS.build(dict(folder, pipeline=ours)),
    }
    datasets["r2mm, no cache"].pipeline.transforms[0].images.cache.clear()  # as on data too large for it
    runs = {name: partial(lambda d: [d[i % len(d)] for i in range(20)], dataset) for name, dataset in datasets.items()}
    yield "the mosaic pipeline at 640 px (ms an image)", {k: 50 * v for k, v in interleaved(runs, rounds).items()}


def scoring(data: Path | None, device: torch.device, rounds: int) -> Iterator[Row]:
    """Each starts from arrays in memory."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng, samples, found = np.random.default_rng(0), [], []
    for _ in range(5000):
        corners = rng.uniform(0, 400, (7, 2))
        samples.append(
            s := Sample.of(
                "/", 640, 640, np.hstack([corners, corners + rng.uniform(10, 200, (7, 2))]), rng.integers(80, size=7)
            )
        )
        near, noise = rng.integers(7, size=300), rng.uniform(0, 1, 300)
        boxes = s.boxes[near] + rng.uniform(0, 60, (300, 1)) * noise[:, None]
        labels = np.where(noise < 0.3, s.labels[near], rng.integers(80, size=300))
        found.append(Detections(UprightBoxes(boxes), labels, 1 - noise * rng.uniform(0.5, 1, 300)))
    results = {}

    def ours() -> None:
        results["r2mm"] = coco_scores(samples, found, [str(i) for i in range(80)])["AP"]

    def reference() -> None:
        def rows(item: Sample | Detections, image: int, last: np.ndarray) -> np.ndarray:
            sides = item.boxes[:, 2:].astype(float) - item.boxes[:, :2]
            return np.column_stack([np.full(len(last), image), item.boxes[:, :2], sides, last, item.labels])

        truth, labelled = COCO(), np.concatenate([rows(s, i, s.areas) for i, s in enumerate(samples)]).tolist()
        boxes = [
            dict(id=n, image_id=int(r[0]), bbox=r[1:5], area=r[5], category_id=int(r[6]), iscrowd=0)
            for n, r in enumerate(labelled, 1)
        ]
        ids = {key: [dict(id=i) for i in range(count)] for key, count in (("images", 5000), ("categories", 80))}
        truth.dataset = dict(info={}, annotations=boxes, **ids)
        with contextlib.redirect_stdout(io.StringIO()):
            truth.createIndex()
            evaluation = COCOeval(
                truth, truth.loadRes(np.concatenate([rows(f, i, f.scores) for i, f in enumerate(found)])), "bbox"
            )
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        results["pycocotools"] = evaluation.stats[0]

    yield "scoring 5,000 images × 300 boxes (s)", interleaved({"r2mm": ours, "pycocotools": reference}, 1, 0)
    yield "  its AP, less pycocotools'", {"difference": results["r2mm"] - results["pycocotools"]}


def commands(data: Path | None, device: torch.device, rounds: int) -> Iterator[Row]:
    """From the start of the process to its end, with the shipped BCCD detector."""
    from r2mm.data.read import read_dataset

    folder, out = _folder(data).absolute(), Path(SCRATCH.name)
    model = "sbdet_n_bccd" if data else Path(_runner(data, device).work_dir) / "last.pth"
    test, on = read_dataset(folder).split("test"), ["--device", device]
    (images := out / "images").mkdir()
    for sample in test:
        (images / Path(sample.path).name).symlink_to(sample.path)
    lines = {
        "import r2mm": ["-c", "import r2mm"],
        "r2mm --help": ["-m", "r2mm", "--help"],
        "r2mm predict, 1 image": ["-m", "r2mm", "predict", model, test[0].path, *on],
        f"r2mm predict, {len(test)} images": ["-m", "r2mm", "predict", model, images, *on],
        f"r2mm test, {len(test)} images": ["-m", "r2mm", "test", model, "--data", folder, "--work-dir", out, *on],
    }
    run = partial(subprocess.run, check=True, capture_output=True, cwd=out)
    yield (
        "commands (s)",
        interleaved({k: partial(run, [sys.executable, *map(str, v)]) for k, v in lines.items()}, min(rounds, 3), 0),
    )
