"""Angle errors on bars and squares at every whole degree. Run: python -m benchmarks.angles FOLDER"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import r2mm
from r2mm.data.images import write_image
from r2mm.structures.boxes import OrientedBoxes

SHAPES = ("bar", "square")
PERIODS, TARGETS = (180, 90), (2, 4)  # degrees
SEAMS, NEAR = (0, 45, 90, 135), 3  # where heads that predict an angle jump
CELL, GRID = 64, 3  # each object has a cell to itself


class Scene(NamedTuple):
    image: np.ndarray
    boxes: OrientedBoxes
    labels: np.ndarray
    degrees: np.ndarray


def draw(labels: np.ndarray, degrees: np.ndarray, rng: np.random.Generator, side: int = CELL * GRID) -> Scene:
    """Bars of 32 to 52 px and 3 to 7 times as long as wide, and squares of 18 to 34 px, on a noisy ground."""
    count, is_bar = len(labels), labels == 0
    cells = np.column_stack(np.divmod(rng.permutation((side // CELL) ** 2)[:count], side // CELL))
    long = np.where(is_bar, rng.uniform(32, 52, count), rng.uniform(18, 34, count))
    short = long / np.where(is_bar, rng.uniform(3, 7, count), 1)
    rows = np.column_stack([(cells + 0.5) * CELL + rng.uniform(-4, 4, (count, 2)), long, short, np.radians(degrees)])
    image = cv2.resize(rng.uniform(20, 110, (4, 4, 3)), (side, side), interpolation=cv2.INTER_CUBIC)
    pixels = np.arange(side) + 0.5 + 1j * (np.arange(side)[:, None] + 0.5)
    for x, y, w, h, angle in rows:
        own = (pixels - complex(x, y)) * np.exp(-1j * angle)
        cover = (w / 2 + 0.5 - abs(own.real)).clip(0, 1) * (h / 2 + 0.5 - abs(own.imag)).clip(0, 1)
        image += cover[..., None] * (rng.uniform(140, 255, 3) - image)
    image += rng.normal(0, 5, image.shape)
    return Scene(image.clip(0, 255).astype(np.uint8), OrientedBoxes(rows), labels, degrees)


def scenes(copies: int, seed: int) -> Iterator[Scene]:
    """Each shape ``copies`` times at each degree from 0 to 179."""
    rng = np.random.default_rng(seed)
    for objects in rng.permutation(copies * 360).reshape(-1, GRID**2):
        yield draw(objects // 180 % 2, objects % 180, rng)


def write_data(folder: Path) -> Path:
    """The train and val splits, in YOLO-OBB layout."""
    for seed, (split, copies) in enumerate({"train": 6, "val": 1}.items()):
        (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
        for index, (image, boxes, labels, _) in enumerate(scenes(copies, seed)):
            write_image(folder / "images" / split / f"{index:04}.png", image)
            rows = np.column_stack([labels, boxes.corners.reshape(-1, 8) / len(image)])
            np.savetxt(folder / "labels" / split / f"{index:04}.txt", rows, ["%d"] + ["%.6f"] * 8)
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(SHAPES)}\n")
    return folder


def trained(folder: Path, boxes: str, epochs: int) -> Path:
    """The small exact model's checkpoint. A run that is there already is continued."""
    data, options = write_data(folder / "data"), {"train_cfg.max_epochs": epochs}
    run = r2mm.train("sbdet_t_exact", data, folder / f"{boxes}_{epochs}", resume=True, boxes=boxes, cfg_options=options)
    return run / "best.pth"


def measure(detector: "r2mm.Detector", copies: int = 20) -> tuple[np.ndarray, int]:
    """Errors in degrees ``(shapes, 180, copies)`` on new scenes, and how many objects were missed.

    An object with no box of its class at IoU 0.5 is missed, and is given the greatest error that it can have.
    """
    errors: list[list[list[float]]] = [[[] for _ in range(180)] for _ in SHAPES]
    missed = 0
    for image, boxes, labels, degrees in scenes(copies, seed=2):
        (found,) = detector(image)
        matches = (boxes.iou(found.shapes) >= 0.5) & (labels[:, None] == found.labels)
        for label, degree, match in zip(labels, degrees, matches, strict=True):
            half = PERIODS[label] / 2
            guess = np.degrees(found.oriented[match.argmax(), 4]) if match.any() else degree + half
            errors[label][degree].append(abs((guess - degree + half) % (2 * half) - half))
            missed += not match.any()
    return np.array(errors), missed


def plot(errors: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    top = 1.1 * np.percentile(errors, 90, axis=2).max()
    for axes, shape, own in zip(figure.subplots(2, sharex=True), SHAPES, errors, strict=True):
        axes.fill_between(range(180), *np.percentile(own, (10, 90), axis=1), alpha=0.25, lw=0, label="10% to 90%")
        axes.plot(np.median(own, 1), label="median")
        axes.set(xlim=(0, 179), ylim=(0, top), xticks=SEAMS, ylabel="error, degrees")
        axes.set_title(f"{shape}s: median {np.median(own):.2f}°", loc="left")
        axes.grid(axis="x")
    axes.set_xlabel("true angle, degrees")
    axes.legend(loc="upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the run")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--picture", type=Path, default=Path(__file__).parents[1] / "docs/pictures/angles.png")
    args = parser.parse_args()
    errors, missed = measure(r2mm.Detector(trained(args.folder, "oriented", args.epochs)))
    plot(errors, args.picture)
    near = [f"within {NEAR}° of {seam}°" for seam in SEAMS]
    print(f"| median error | target | all angles | {' | '.join(near)} | worst degree |\n" + "| --- " * 8 + "|")
    for shape, target, own in zip(SHAPES, TARGETS, errors, strict=True):
        at_seams = [np.median(own[np.arange(seam - NEAR, seam + NEAR + 1)]) for seam in SEAMS]
        figures = (np.median(own), *at_seams, np.median(own, 1).max())
        print(f"| {shape}s | {target}° | {' | '.join(f'{figure:.2f}°' for figure in figures)} |")
    print(f"\n{missed} of {errors.size:,} objects were missed.")


if __name__ == "__main__":
    main()
