"""The CPU time of oriented boxes' geometry, beside upright boxes'. Run: python -m benchmarks.oriented"""

import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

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


def main() -> None:
    rng = np.random.default_rng(0)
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


if __name__ == "__main__":
    main()
