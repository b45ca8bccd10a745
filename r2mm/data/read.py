"""Find out which format a folder's labels are in, and read them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from r2mm.data.classification import ClassifiedImages, find_classified
from r2mm.data.formats.annotations import Contents
from r2mm.data.formats.building import build_dataset
from r2mm.data.formats.coco import read_coco
from r2mm.data.formats.cvat import read_cvat
from r2mm.data.formats.dota import read_dota
from r2mm.data.formats.files import stem_of
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.geojson import read_geojson
from r2mm.data.formats.label_images import read_label_images
from r2mm.data.formats.label_studio import read_label_studio
from r2mm.data.formats.labelme import read_labelme
from r2mm.data.formats.tables import read_tables
from r2mm.data.formats.unread import refuse_unread
from r2mm.data.formats.voc import read_voc
from r2mm.data.formats.yolo import read_yolo
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError
from r2mm.structures.boxes import BOX_TYPES

# In order of preference, each with the suffixes of the files that a user may name instead of the folder.
_FORMATS: dict[str, tuple[Callable[[Folder], Contents | None], tuple[str, ...]]] = {
    "coco": (read_coco, (".json",)),
    "voc": (read_voc, (".xml",)),
    "yolo": (read_yolo, (".yaml", ".yml")),
    "dota": (read_dota, ()),
    "cvat": (read_cvat, (".xml",)),
    "labelme": (read_labelme, (".json",)),
    "labelstudio": (read_label_studio, (".json",)),
    "csv": (read_tables, (".csv", ".tsv")),
    "geojson": (read_geojson, (".geojson", ".json")),
    "masks": (read_label_images, ()),
}
_NO_BOXES = "no COCO JSON, Pascal VOC, YOLO, DOTA, CVAT, LabelMe, Label Studio, CSV, GeoJSON or label images"


class _Reading(NamedTuple):
    """A folder as one format sees it. Images go by stem, as each format may have its own copy of them."""

    layout: str
    contents: Contents
    notes: dict[str, list[str]]
    with_boxes: dict[str, str]  # and the file that says so
    assumed_empty: set[str]


def read_dataset(root: str | Path, box_type: str | None = None) -> LabelledImages:
    """Read and check a detection data set: its folder, its data.yaml, or one file of labels.

    Boxes are oriented if the labels hold rotated ones, unless `box_type` says "upright" or "oriented".
    """
    folder, layouts = _open(root, box_type)
    if data := _find_labelled(folder, layouts):
        return data
    refuse_unread(folder, is_last_resort=True)
    raise UserError(f"{root}: found {len(folder.images):,} images but {_NO_BOXES}")


def read_any(root: str | Path, box_type: str | None = None) -> LabelledImages | ClassifiedImages:
    """Detection data if the folder has boxes, or else classification data."""
    folder, layouts = _open(root, box_type)
    data = _find_labelled(folder, layouts)
    if data and (box_type or data.without_area or any(map(any, data.splits.values()))):
        return data
    refuse_unread(folder)
    if box_type is None and not folder.named_file:
        folder.notes.clear()
        if classified := find_classified(folder):
            return classified
    if data:
        return data
    refuse_unread(folder, is_last_resort=True)
    others = f"to make {box_type} boxes from" if box_type else "and no class folders, MNIST or CIFAR files"
    raise UserError(f"{root}: found {_NO_BOXES}, {others}")


def _open(root: str | Path, box_type: str | None) -> tuple[Folder, list[str]]:
    """The folder to read, and the formats that it may be read in."""
    if box_type is not None and box_type not in BOX_TYPES:
        raise UserError(f"boxes are {' or '.join(BOX_TYPES)}, not {box_type!r}")
    path = Path(root).expanduser()
    if not path.is_file():
        return Folder(path, box_type), list(_FORMATS)
    layouts = [layout for layout, (_, suffixes) in _FORMATS.items() if path.suffix.lower() in suffixes]
    if not layouts:
        raise UserError(f"{root}: give the data set's folder, its data.yaml, or a JSON, XML or CSV file of labels")
    folder = Folder(path.parent, box_type)
    chosen = str(folder.root / path.name)
    if layouts != ["yolo"] and not folder.images:  # as in annotations/ beside the images
        folder = Folder(folder.root.parent, box_type)
    suffixes = [suffix for layout in layouts for suffix in _FORMATS[layout][1]]
    folder.claim(other for other in folder.ending_in(*suffixes) if other != chosen)
    folder.named_file = None if layouts == ["yolo"] else chosen
    return folder, layouts


def _find_labelled(folder: Folder, layouts: list[str]) -> LabelledImages | None:
    if not (readings := _read_formats(folder, layouts)):
        return None
    chosen = _choose(folder, readings)
    if not chosen.with_boxes:
        refuse_unread(folder)
    folder.notes = chosen.notes
    others = [path for other in readings if other is not chosen for path in dict.fromkeys(other.with_boxes.values())]
    others += folder.ending_in(".xml", ".geojson", *(() if chosen.layout == "yolo" else (".yaml",)))
    for path in others:
        if not path.endswith(".aux.xml"):  # GDAL's notes on an image
            folder.note(f"files that were not read, as the labels are {chosen.layout.upper()}", path)
    return build_dataset(folder, chosen.layout, chosen.contents)


def _read_formats(folder: Folder, layouts: list[str]) -> list[_Reading]:
    """Each format that the folder has, up to one that accounts for its images."""
    readings: list[_Reading] = []
    for layout in layouts:
        if layout == "masks" and any(reading.with_boxes for reading in readings):
            break  # masks are often there for another task
        folder.notes = {}
        try:
            contents = _FORMATS[layout][0](folder)
        except UserError as error:
            if not (sound := [reading for reading in readings if len(reading.with_boxes) > len(reading.assumed_empty)]):
                raise
            sound[0].notes[f"files that are not valid {layout.upper()} labels, not read"] = [str(error)]
            continue
        if not contents:
            continue
        annotations = contents.annotations
        with_boxes = {stem_of(item.image): item.source for item in annotations if item.boxes}
        assumed_empty = {stem_of(item.image) for item in annotations if item.is_assumed} - with_boxes.keys()
        readings.append(_Reading(layout, contents, folder.notes, with_boxes, assumed_empty))
        if with_boxes and not assumed_empty and 2 * len(annotations) > len(folder.images):
            break
    return readings


def _choose(folder: Folder, readings: list[_Reading]) -> _Reading:
    """The first that is no stray file or two, and that takes no image for empty in which another format has boxes."""
    most = max(len(reading.with_boxes) for reading in readings)
    clashes = []
    for reading in readings:
        if 2 * len(reading.with_boxes) >= most:
            missed = [(other, stem) for other in readings for stem in reading.assumed_empty & other.with_boxes.keys()]
            if not missed:
                return reading
            clashes += [(reading, other, other.with_boxes[stem]) for other, stem in missed]
    first, second, example = min(clashes, key=lambda clash: clash[2])
    raise UserError(
        f"{folder.root}: some images have only {first.layout.upper()} labels and some only {second.layout.upper()} "
        f"({folder.relative(example)}); save them all in one format"
    )
