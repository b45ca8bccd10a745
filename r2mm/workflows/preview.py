"""Pictures of a data set's samples, as they are and as training sees them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from r2mm.data.classification import ClassifiedImages
from r2mm.data.drawing import contact_sheet, draw_caption, draw_objects
from r2mm.data.images import View, measure_bands, open_image, picture, write_image
from r2mm.data.resizing import center_crop, resize
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError
from r2mm.folders import new_folder
from r2mm.openmmlab.boxes import from_mmdet
from r2mm.openmmlab.classifier import jitter
from r2mm.openmmlab.configs import load_config
from r2mm.openmmlab.mosaic import FastMosaic
from r2mm.openmmlab.transforms import Reorient, ScaleHSV, swap_red_and_blue
from r2mm.structures.affine import scaling
from r2mm.structures.bands import parse_bands
from r2mm.structures.instances import Instances
from r2mm.training.planning.sizes import Objects

COUNT, CELL = 12, 400
Pictures = list[np.ndarray]
Chosen = tuple[int, ...] | None


def _drawn(pixels: np.ndarray, objects: Instances, width: int, height: int, classes: tuple[str, ...]) -> np.ndarray:
    """``objects`` lie in an image of that width and height."""
    factor = CELL / max(width, height)
    shown = resize(picture(pixels), max(round(width * factor), 1), max(round(height * factor), 1))
    return draw_objects(shown, objects.moved(scaling(factor)), classes)


def _detection_samples(
    data: LabelledImages, split: list, rows: np.ndarray, chosen: Chosen
) -> tuple[Pictures, Pictures]:
    samples = [split[row] for row in rows]
    is_mixed = len({count for count, _ in data.image_kinds}) > 1  # the odd image may not be among the drawn ones
    bands = measure_bands([sample.path for sample in (split if is_mixed else samples)], chosen)
    views = (View(open_image(sample.path), bands).overview(CELL) for sample in samples)
    plain = [
        _drawn(pixels, one, one.width, one.height, data.classes) for pixels, one in zip(views, samples, strict=True)
    ]
    if not any(len(sample.counted) for sample in split):
        return plain, plain
    objects, recipe = Objects(split), load_config("sbdet_t_exact").train_dataloader.dataset.pipeline
    size = objects.crop(objects.scale)
    crops, colours, augmented = FastMosaic(size, scale=0.25, mosaic=0), ScaleHSV(recipe[1].gains), []
    crops.read_from(samples, bands, dict(scale=objects.scale))
    for item in (Reorient()(colours(crops({}))) for _ in range(COUNT)):
        labelled = Instances(from_mmdet(item["gt_bboxes"]), item["gt_bboxes_labels"])
        augmented.append(_drawn(swap_red_and_blue(item["img"]), labelled, size, size, data.classes))
    return plain, augmented


def _classified_samples(
    data: ClassifiedImages, split: Any, rows: np.ndarray, chosen: Chosen
) -> tuple[Pictures, Pictures]:
    bands = measure_bands(sources := [split.images[row] for row in rows], chosen)
    images = [picture(center_crop(View(open_image(source), bands).read(), CELL)) for source in sources]
    batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    varied = (jitter(batch, **load_config("r2net_n").model.augment) * 255).byte().permute(0, 2, 3, 1).numpy()

    def captioned(pictures: Any) -> Pictures:
        pairs = zip(pictures, split.labels[rows], strict=True)
        return [draw_caption(image, data.classes[label], label) for image, label in pairs]

    return captioned(images), captioned(varied)


def draw_samples(data: LabelledImages | ClassifiedImages, out: Path | None, bands: str | None = None) -> list[Path]:
    if not out and Path.cwd().resolve().is_relative_to(data.root.resolve()):
        raise UserError(f"the pictures would land inside {data.root}, which is never written to: give --out DIR")
    split: Any = next(split for split in data.splits.values() if len(split))
    np.random.seed(0)
    rows = np.sort(np.random.permutation(len(split))[:COUNT])
    draw: Any = _detection_samples if isinstance(data, LabelledImages) else _classified_samples
    sheets = draw(data, split, rows, parse_bands(bands) if bands else None)
    out = out or new_folder(Path("work_dirs/data"))
    for name, pictures in zip(("samples.jpg", "augmented.jpg"), sheets, strict=True):
        write_image(out / name, contact_sheet(pictures, cell=CELL))
    return [out / "samples.jpg", out / "augmented.jpg"]
