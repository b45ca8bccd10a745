"""YOLO, or YOLO-OBB for oriented boxes, in the folders that Ultralytics and CVAT both expect."""

import numpy as np
import yaml

from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.writers.base import LabelWriter, lines
from r2mm.inference.writers.files import write_text


class YoloWriter(LabelWriter):
    IMAGES, LABELS = "images/train", "labels/train/{}.txt"

    def start(self) -> None:
        config = {"train": self.IMAGES, "names": dict(enumerate(self.classes))}
        write_text(self.folder / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))

    def add(self, item: Item, found: Detections) -> None:
        name = self.free_name(item.file_name)
        is_upright = found.oriented is None
        points = np.stack([found.shapes.centers, found.shapes.sides], 1) if is_upright else found.corners
        fractions = points / (item.raster.width, item.raster.height)
        # No score follows: CVAT would take it for a track's id, and Ultralytics refuses it.
        rows = zip(found.labels, fractions, strict=True)
        write_text(self.label_file(name), lines((label, *map("{:.7f}".format, row.flat)) for label, row in rows))
        self.add_image(item, name)
