"""Two classes that differ only in the fifth of five 16-bit bands: ``python -m benchmarks.bands DIR``."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import tifffile

import r2mm
from r2mm.data.formats.coco import write_coco
from r2mm.data.samples import Sample
from r2mm.text import table

SIDE, CELL, FIFTH = 192, 48, {"dry": 1900, "wet": 2300}


def write_scenes(folder: Path, count: int, rng: np.random.Generator) -> None:
    folder.mkdir(parents=True)
    samples = []
    for index in range(count):
        ground = cv2.resize(rng.uniform(600, 1400, (4, 4, 5)), (SIDE, SIDE))
        boxes, labels = [], []
        for corner in np.argwhere(rng.random((SIDE // CELL,) * 2) < 0.4) * CELL:
            radius, label = rng.uniform(9, 16), rng.integers(2)
            x, y = corner + rng.uniform(radius, CELL - radius, 2)
            rows, columns = np.mgrid[:SIDE, :SIDE] + 0.5
            ground[np.hypot(columns - x, rows - y) < radius] = [*rng.uniform(1800, 3500, 4), [*FIFTH.values()][label]]
            boxes.append([x - radius, y - radius, x + radius, y + radius])
            labels.append(label)
        pixels = (ground + rng.normal(0, 60, ground.shape)).astype(np.uint16)
        tifffile.imwrite(path := folder / f"{index}.tif", pixels, photometric="minisblack", planarconfig="contig")
        samples.append(Sample.of(path, SIDE, SIDE, boxes, labels))
    write_coco(folder / "annotations.json", list(FIFTH), samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the scenes and the run")
    parser.add_argument("--epochs", type=int, default=20)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    for split, count in (("train", 120), ("val", 20), ("test", 40)):
        write_scenes(args.folder / "scenes" / split, count, rng)
    options = {"train_cfg.max_epochs": args.epochs}
    weights = r2mm.train(data=args.folder / "scenes", work_dir=args.folder / "run", cfg_options=options) / "last.pth"
    scores = {model.name: r2mm.test(model, args.folder / "scenes") for model in (weights, r2mm.export(weights, "onnx"))}
    keys = ("AP", "AP50", "F1")
    print(table([["model", *keys], *([name, *(f"{one[key]:.4f}" for key in keys)] for name, one in scores.items())]))


if __name__ == "__main__":
    main()
