"""Pictures of a data set's samples, as they are and as training sees them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine import DefaultScope

from r2mm.data.classification import ClassifiedImages
from r2mm.data.drawing import contact_sheet, draw_caption, draw_objects
from r2mm.data.images import as_rgb, measure_intensity, read_image, write_image
from r2mm.data.resizing import center_crop, letterbox
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError
from r2mm.folders import new_folder
from r2mm.openmmlab.classifier import jitter
from r2mm.openmmlab.configs import load_config
from r2mm.structures.boxes import UprightBoxes
from r2mm.structures.instances import Instances

COUNT, CELL = 12, 400
Pictures = list[np.ndarray]


def _detection_samples(data: LabelledImages, samples: list, chosen: np.ndarray) -> tuple[Pictures, Pictures]:
    intensity = measure_intensity(sample.path for sample in samples)
    plain = []
    for sample in (samples[index] for index in chosen):
        image, placement = letterbox(read_image(sample.path, intensity), CELL / max(sample.width, sample.height))
        placed = Instances(UprightBoxes(placement.place(sample.boxes)), sample.labels)
        plain.append(draw_objects(image, placed, data.classes))
    mosaic, *others = load_config("sbdet_n").train_dataloader.dataset.pipeline[:-1]
    pipeline = [{**mosaic, "size": CELL, "close_last": 0}, *others]
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(
            dict(type="DetectionFolder", split="", pipeline=pipeline, intensity=intensity, lazy_init=True)
        )
    dataset.data_list, dataset._fully_initialized = [samples[index] for index in chosen], True
    items = (dataset[index] for index in range(len(chosen)))
    return plain, [
        draw_objects(x["img"][..., ::-1], Instances(UprightBoxes(x["gt_bboxes"]), x["gt_bboxes_labels"]), data.classes)
        for x in items
    ]


def _classified_samples(data: ClassifiedImages, split: Any, chosen: np.ndarray) -> tuple[Pictures, Pictures]:
    paths = isinstance(split.images, list)
    intensity = measure_intensity(split.images) if paths else None
    images = [center_crop((read_image if paths else as_rgb)(split.images[i], intensity), CELL) for i in chosen]  # type: ignore[operator]
    batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    varied = (jitter(batch, **load_config("r2net_n").model.augment) * 255).byte().permute(0, 2, 3, 1).numpy()

    def captioned(pictures: Any) -> Pictures:
        pairs = zip(pictures, split.labels[chosen], strict=True)
        return [draw_caption(picture, data.classes[label], label) for picture, label in pairs]

    return captioned(images), captioned(varied)


def draw_samples(data: LabelledImages | ClassifiedImages, out: Path | None) -> list[Path]:
    if not out and Path.cwd().resolve().is_relative_to(data.root.resolve()):
        raise UserError(f"the pictures would land inside {data.root}, which is never written to: give --out DIR")
    split: Any = next(split for split in data.splits.values() if len(split))
    np.random.seed(0)
    chosen = np.sort(np.random.permutation(len(split))[:COUNT])
    draw: Any = _detection_samples if isinstance(data, LabelledImages) else _classified_samples
    sheets = draw(data, split, chosen)
    out = out or new_folder(Path("work_dirs/data"))
    for name, pictures in zip(("samples.jpg", "augmented.jpg"), sheets, strict=True):
        write_image(out / name, contact_sheet(pictures, cell=CELL))
    return [out / "samples.jpg", out / "augmented.jpg"]
