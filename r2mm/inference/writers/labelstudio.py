"""Label Studio's tasks, with the results as their predictions, and the labelling config that they fit."""

import os
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from r2mm.data.drawing import class_colour
from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.writers.base import LabelWriter, rounded
from r2mm.inference.writers.files import JsonList, write_text


def _rectangles(found: Detections, size: tuple[int, int]) -> list[dict[str, Any]]:
    """In percent of the image, and turned clockwise about one corner.

    Label Studio refuses a percentage over 100. So that corner is, of those that need none, the one with the least turn.
    """
    corners = found.corners.astype(float)
    along, across = np.roll(corners, -1, 1) - corners, np.roll(corners, 1, 1) - corners
    sides = np.stack([np.linalg.norm(along, axis=2), np.linalg.norm(across, axis=2)], 2)
    percents = 100 * np.dstack([corners / size, sides / size])
    degrees = np.degrees(np.arctan2(along[..., 1], along[..., 0])).round(5)
    best = np.lexsort((np.abs(degrees), (percents - 100).clip(0).sum(2).round(3)))[:, 0]
    values = np.dstack([percents.clip(max=100), degrees % 360])[np.arange(len(found)), best]
    return [dict(zip(("x", "y", "width", "height", "rotation"), row, strict=True)) for row in rounded(values, 5)]


class LabelStudioWriter(LabelWriter):
    def start(self) -> None:
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
        control = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
        for label, name in enumerate(self.classes):
            ElementTree.SubElement(control, "Label", value=name, background=f"#{bytes(class_colour(label)).hex()}")
        ElementTree.indent(view)
        write_text(self.folder / "config.xml", ElementTree.tostring(view, "unicode") + "\n")
        self.tasks = JsonList(self.folder / "tasks.json")

    def add(self, item: Item, found: Detections) -> None:
        name, size = self.free_name(item.file_name), (item.raster.width, item.raster.height)
        self.add_image(item, name)
        shared = {"type": "rectanglelabels", "from_name": "label", "to_name": "image"}
        shared |= {"original_width": size[0], "original_height": size[1], "image_rotation": 0}  # type: ignore[dict-item]
        objects = zip(_rectangles(found, size), found.labels, rounded(found.scores, 5), strict=True)
        result = [
            {"id": f"r{index}", **shared, "value": {**box, "rectanglelabels": [self.classes[label]]}, "score": score}
            for index, (box, label, score) in enumerate(objects)
        ]
        score = round(float(found.scores.mean()), 5) if len(found) else 0
        url = "/data/local-files/?d=" + quote(os.fsencode(f"{self.IMAGES}/{name}"))
        prediction = {"model_version": "r2mm", "score": score, "result": result}
        self.tasks.extend([{"data": {"image": url}, "predictions": [prediction]}])
