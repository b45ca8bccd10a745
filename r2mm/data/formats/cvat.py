"""CVAT for images: one XML file, with boxes that turn about their centres, polygons, ellipses and masks."""

import math
from collections import defaultdict
from xml.etree.ElementTree import Element

import numpy as np

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import NO_AREA, Annotation, Box, Contents, join_parts
from r2mm.data.formats.files import MAX_JSON_BYTES, blamed_on, read_start, read_xml
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import place_named
from r2mm.data.formats.masks import mask_box
from r2mm.data.splits import split_named
from r2mm.errors import UserError

_NOT_OBJECTS = ("tag", "points", "polyline", "skeleton")


def read_cvat(folder: Folder) -> Contents | None:
    contents = Contents([], {})
    for path in folder.ending_in(".xml"):
        if "<annotations" not in read_start(path) or (root := read_xml(path, MAX_JSON_BYTES)).tag != "annotations":
            continue
        if root.find("track") is not None:
            raise UserError(f"{path}: the tracks of `CVAT for video` are not read; export as `CVAT for images`")
        for label in root.iterfind("meta/*/labels/label"):
            if label.findtext("type") not in _NOT_OBJECTS and label.find("parent") is None:
                contents.classes.append(class_name(label.findtext("name") or ""))
        subsets = defaultdict(list)
        with blamed_on(path, "CVAT XML"):
            for image in root.iterfind("image"):
                subset, name = image.get("subset", ""), image.attrib["name"]  # a project has a folder for each subset
                size = float(image.get("width") or 0), float(image.get("height") or 0)
                boxes = join_parts((_read_shape(folder, shape, name), shape.get("group_id")) for shape in image)
                subsets[subset].append(Annotation(f"{subset}/{name}" if subset else name, path, boxes, size))
        for subset, annotations in subsets.items():
            place_named(folder, path, annotations, contents.splits, split_named(subset, strict=False))
    return contents if contents.splits else None


def _read_shape(folder: Folder, shape: Element, image: str) -> Box | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if shape.tag in _NOT_OBJECTS:
        if shape.tag != "tag":
            folder.note(NO_AREA, image)
        return None
    name, angle = class_name(shape.attrib["label"]), math.radians(float(shape.get("rotation") or 0))
    if shape.tag == "box":
        return Box(name, tuple(numbers("xtl", "ytl", "xbr", "ybr"))).turned(angle)
    if shape.tag == "ellipse":
        return Box.ellipse(name, *numbers("cx", "cy", "rx", "ry"), radians=angle)
    if shape.tag == "polygon":
        return Box.around(name, [*map(float, shape.attrib["points"].replace(";", ",").split(","))])
    if shape.tag == "cuboid":
        return Box.around(name, numbers(*(a + b + c for c in "12" for b in ("tl", "bl", "tr", "br") for a in "xy")))
    if shape.tag != "mask":
        raise ValueError(f"<{shape.tag}> is no shape that is known")
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    runs = [*map(int, shape.attrib["rle"].split(","))]  # along the rows, starting with background
    if sum(runs) != width * height:
        raise ValueError(f"a mask of {image} does not fill its {width} × {height} pixels")
    return mask_box(name, np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width), left, top)
