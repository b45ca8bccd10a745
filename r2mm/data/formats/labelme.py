"""LabelMe and X-AnyLabeling: one JSON file of shapes for each image."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import NO_AREA, Annotation, Box, Contents, join_parts
from r2mm.data.formats.files import blamed_on, read_json
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import divide, pair_files, read_lists
from r2mm.data.formats.masks import mask_box

_ROTATED = ("rotation", "oriented_rectangle", "quadrilateral")  # their points are the corners, already turned
_IGNORED = "__ignore__"  # LabelMe's class for regions that count neither way


def read_labelme(folder: Folder) -> Contents | None:
    files, stated = {}, {}
    for path in folder.ending_in(".json"):
        document = read_json(path, "shapes")
        if isinstance(document, dict) and "shapes" in document and {"imagePath", "imageWidth"} & set(document):
            with blamed_on(path, "LabelMe JSON"):
                size = float(document.get("imageWidth") or 0), float(document.get("imageHeight") or 0)
                shapes = ((_read_shape(folder, shape, path), shape.get("group_id")) for shape in document["shapes"])
                files[path], stated[path] = (join_parts(shapes), size), str(document.get("imagePath") or "")
    if not files:
        return None
    listings = read_lists(folder)
    images = pair_files(folder, [*files], stated)
    return Contents([], divide(folder, [Annotation(images[path], path, *files[path]) for path in images], listings))


def _read_shape(folder: Folder, shape: dict[str, Any], path: str) -> Box | None:
    if shape["label"] is None or not (name := class_name(str(shape["label"]))):
        raise ValueError("a shape has no label")
    kind, points = shape.get("shape_type") or "polygon", [(float(x), float(y)) for x, y in shape["points"]]
    if name == _IGNORED:
        folder.note(f"{_IGNORED} regions, left out", path)
        return None
    if kind in ("point", "points", "line", "linestrip"):
        folder.note(NO_AREA, path)
        return None
    box: Box | None = Box.around(name, [value for point in points for value in point], is_quad=kind in _ROTATED)
    if kind == "circle":
        center, on_rim = points
        box = Box.ellipse(name, *center, *[math.dist(center, on_rim)] * 2)
    elif kind == "mask":  # a PNG of the box whose corners the points are
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L"))
        box = mask_box(name, pixels > 0, *map(int, points[0]))
    elif box and kind == "rectangle" and len(points) == 2:  # any two opposite corners; X-AnyLabeling gives all four
        box = Box(name, box.corners)
    elif kind not in ("rectangle", "polygon", "cuboid", *_ROTATED):
        raise ValueError(f"{kind!r} is no shape that is known")
    if box and kind == "rectangle":
        box = box._replace(is_quad=bool(box.outline))
    return box and box._replace(difficult=shape.get("difficult") is True)
