"""The CPU time of oriented boxes, beside upright boxes'. Run: OMP_NUM_THREADS=1 python -m benchmarks.oriented FOLDER"""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import r2mm
from benchmarks import angles
from benchmarks.timing import interleaved
from r2mm.structures.boxes import Boxes, OrientedBoxes, UprightBoxes

# The objects, the candidates for each, and the image's side.
SCENES = {
    "an ordinary image": (15, 20, 640),
    "one object": (1, 300, 640),
    "a car park": (2_000, 10, 1024),
    "no two alike": (20_000, 1, 1024),
    "a heap": (20_000, 1, 256),
    "a whole scene": (100_000, 2, 20_000),
}


def candidates(objects: int, copies: int, side: int, rng: np.random.Generator) -> OrientedBoxes:
    """Boxes of 20 to 80 by 10 to 30 px at any angle, each found several times over with small errors."""
    rows = rng.uniform((0, 0, 20, 10, -np.pi / 2), (side, side, 80, 30, np.pi / 2), (objects, 5)).repeat(copies, 0)
    return OrientedBoxes(rows + rng.normal(0, (1, 1, 2, 1, 0.03), rows.shape))


def milliseconds(run: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(run, timer=time.process_time, number=1, repeat=3))


def nms_milliseconds(boxes: Boxes, scores: np.ndarray, iou: float) -> float:
    return milliseconds(partial(boxes.nms, scores, np.zeros(len(boxes), int), iou))


def geometry(rng: np.random.Generator) -> None:
    print("| NMS, ms | candidates | IoU 0.1 | IoU 0.3 | IoU 0.5 | IoU 0.7 | upright, IoU 0.7 |\n" + "| --- " * 7 + "|")
    for name, scene in SCENES.items():
        boxes = candidates(*scene, rng)
        scores = rng.random(len(boxes), np.float32)
        cells = [f"{nms_milliseconds(boxes, scores, iou):.1f}" for iou in (0.1, 0.3, 0.5, 0.7)]
        # OpenCV compares each candidate with every kept box, which takes seconds on the larger scenes.
        upright = f"{nms_milliseconds(UprightBoxes(boxes.bounds), scores, 0.7):.1f}" if scene[0] <= 2_000 else ""
        print(f"| {name} | {len(boxes):,} | {' | '.join(cells)} | {upright} |", flush=True)
    boxes = candidates(2_000, 1, 1024, rng)
    print("\n| 2,000 boxes | ms |\n| --- | --- |")
    for name, run in {
        "IoU of every pair": partial(boxes.iou, boxes),
        "around their corners": partial(OrientedBoxes.around, boxes.corners),
        "clipped": partial(boxes.clipped, (256, 256, 768, 768)),
    }.items():
        print(f"| {name} | {milliseconds(run):.1f} |")


def prediction(folder: Path, epochs: int, rng: np.random.Generator) -> None:
    """From pixels to boxes after NMS. The models are trained, as their scores decide how much NMS has to do."""
    detectors = {kind: r2mm.Detector(angles.trained(folder, kind, epochs), scale=1) for kind in ("upright", "oriented")}
    print("\n| 640 px, objects | found upright | found oriented | upright, ms | oriented, ms | ratio |")
    print("| --- " * 6 + "|")
    for count in (0, 15, 100):
        image = angles.draw(rng.integers(2, size=count), rng.integers(180, size=count), rng, 640).image
        runs = {kind: partial(detector, image) for kind, detector in detectors.items()}
        upright, oriented = interleaved(runs, 40, 3, time.process_time).values()
        found = " | ".join(str(len(run()[0])) for run in runs.values())
        print(f"| {count} | {found} | {1000 * upright:.1f} | {1000 * oriented:.1f} | {oriented / upright:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="that of benchmarks.angles; without it, only geometry")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    geometry(np.random.default_rng(0))
    if args.folder:
        prediction(args.folder, args.epochs, np.random.default_rng(1))


if __name__ == "__main__":
    main()
