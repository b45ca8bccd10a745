"""COCO JSON and images. An oriented box is a polygon and hotcoco's ``obb``, with the upright box around it."""

import shutil
import tempfile

from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.writers.base import LabelWriter, rounded
from r2mm.inference.writers.files import as_json, encoded, new_file


def _outlines(found: Detections) -> list[dict[str, list]]:
    if found.oriented is None:
        return [{"segmentation": []}] * len(found)
    pairs = zip(rounded(found.corners.reshape(-1, 8)), rounded(found.oriented, 5), strict=True)
    return [{"segmentation": [corners], "obb": box} for corners, box in pairs]


class CocoWriter(LabelWriter):
    IMAGES = ""

    def start(self) -> None:
        # Two lists grow at once, so they wait on disk.
        self.lists = {key: tempfile.TemporaryFile(dir=self.folder) for key in ("images", "annotations")}  # noqa: SIM115
        self.lengths = dict.fromkeys(self.lists, 0)

    def add(self, item: Item, found: Detections) -> None:
        name = self.free_name(item.file_name)
        self.add_image(item, name)
        image = self._append("images", file_name=str(name), width=item.raster.width, height=item.raster.height)
        columns = rounded(found.boxes), _outlines(found), rounded(found.shapes.areas)
        for label, score, (left, top, right, bottom), outline, area in zip(
            found.labels.tolist(), rounded(found.scores, 5), *columns, strict=True
        ):
            self._append(
                "annotations",
                image_id=image,
                category_id=label + 1,
                bbox=[left, top, round(right - left, 2), round(bottom - top, 2)],
                **outline,
                area=area,
                iscrowd=0,
                score=score,
            )

    def _append(self, key: str, **entry: object) -> int:
        number = self.lengths[key] + 1
        self.lists[key].write(encoded((",\n" if number > 1 else "\n") + as_json({"id": number, **entry})))
        self.lengths[key] = number
        return number

    def close(self) -> None:
        categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(self.classes, 1)]
        with new_file(self.folder / "annotations.json") as file, self.lists["images"], self.lists["annotations"]:
            file.write(encoded(f'{{"info": {{}}, "licenses": [], "categories": {as_json(categories)}'))
            for key, entries in self.lists.items():
                file.write(encoded(f',\n"{key}": ['))
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write(b"\n]")
            file.write(b"}\n")
