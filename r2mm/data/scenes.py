"""Scenes of shapes at random angles, for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np

from r2mm.data.formats.coco import write_coco
from r2mm.data.images import write_image
from r2mm.data.samples import Sample
from r2mm.structures.boxes import Boxes, OrientedBoxes, UprightBoxes

_WING = [(1, 0), (0.75, 0.14), (0.3, 0.14), (-0.15, 0.95), (-0.35, 0.95), (-0.15, 0.14), (-0.7, 0.12), (-0.9, 0.4)]
_HULL = [(1, 0), (0.75, 0.27), (0.3, 0.42), (-0.85, 0.38)]
_RAYS = [(r * np.cos(i * np.pi / 5), r * np.sin(i * np.pi / 5)) for i, r in enumerate([1, 0.45] * 3)]
# Each shape is an upper half, and its mirror image.
SHAPES = {
    name: np.array([*half, *((x, -y) for x, y in half[::-1])])
    for name, half in {"plane": _WING, "boat": _HULL, "star": _RAYS}.items()
}
_SUBPIXEL_BITS = 4


def draw_scene(rng: np.random.Generator, size: int, oriented: bool = False) -> tuple[np.ndarray, Boxes, list[int]]:
    """An RGB image, and the boxes and labels of its shapes. A star has no axis, so oriented scenes have none."""
    ground = cv2.resize(rng.uniform(20, 110, (4, 4, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    image = (ground + rng.normal(0, 5, ground.shape)).clip(0, 255).astype(np.uint8)
    placed: list[tuple[np.ndarray, float]] = []
    boxes, labels = [], []
    for _ in range(12):
        radius = size * rng.uniform(0.13, 0.22)
        center = rng.uniform(radius, size - radius, 2)
        if any(np.linalg.norm(center - other) < 0.9 * (radius + reach) for other, reach in placed):
            continue
        label, angle = int(rng.integers(len(SHAPES) - oriented)), rng.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        shape = list(SHAPES.values())[label]
        outline = shape @ rotation * radius + center
        corners = np.round((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(image, [corners], rng.uniform(140, 255, 3).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
        placed.append((center, radius))
        boxes.append(UprightBoxes.around([shape]).corners[0] @ rotation * radius + center if oriented else outline)
        labels.append(label)
    return image, (OrientedBoxes if oriented else UprightBoxes).around(boxes), labels


def _dota_text(sample: Sample) -> str:
    rows = zip(sample.corners.reshape(-1, 8).tolist(), sample.labels.tolist(), strict=True)
    return "".join(f"{' '.join(f'{x:.2f}' for x in corners)} {list(SHAPES)[label]} 0\n" for corners, label in rows)


def write_scenes(folder: Path, counts: dict[str, int], size: int = 256, oriented: bool = False) -> None:
    """Write ``counts[split]`` scenes per split, in COCO's layout or, if oriented, in DOTA's. No two are alike."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        samples = []
        for index in range(count):
            image, boxes, labels = draw_scene(rng, size, oriented)
            path = folder / split / ("images" if oriented else "") / f"{split}_{index:04}.jpg"
            write_image(path, image)
            samples.append(Sample.of(path, size, size, boxes, labels))
        if oriented:
            (labels_folder := folder / split / "labelTxt").mkdir(exist_ok=True)
            for sample in samples:
                (labels_folder / f"{Path(sample.path).stem}.txt").write_text(_dota_text(sample))
        else:
            write_coco(folder / split / "annotations.json", tuple(SHAPES), samples)
