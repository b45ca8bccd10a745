"""Pascal VOC: one XML file for each image. roLabelImg adds rotated boxes to it."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import BACKGROUND_NAMES, Annotation, Box, Contents
from r2mm.data.formats.files import blamed_on, read_lines, read_start, read_xml, stem_of
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import divide, find_lists, pair_files, read_list
from r2mm.data.formats.unread import format_of_text
from r2mm.errors import UserError

_SIDES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(folder: Folder) -> Contents | None:
    files: dict[str, tuple[list[Box], tuple[float, float]]] = {}
    stated = {}
    for path in folder.ending_in(".xml"):
        start = "" if files else read_start(path)  # once one file is VOC, the others hardly need this look
        if "<annotations" in start or format_of_text(".xml", start):  # CVAT's may be large
            continue
        if (root := read_xml(path)).tag == "annotation":
            size = _number(root, "size/width", path, "0"), _number(root, "size/height", path, "0")
            files[path] = [_read_box(element, path) for element in root.findall("object")], size
            stated[path] = (root.findtext("filename") or "").strip()
    if not files:
        return None
    labelled = set(map(stem_of, files))
    listings = []
    for path, split in find_lists(folder).items():
        # The labels of VOC2012's test images are not public; the few files there serve other tasks.
        if split == "test" and "VOC2012" in Path(path).parts and not labelled.issuperset(read_lines(path)):
            folder.note("test lists whose labels are not public, left out", path)
        else:
            listings.append(read_list(folder, path, split))
    annotations = [
        Annotation(image, path, *files[path]) for path, image in pair_files(folder, [*files], stated).items()
    ]
    return Contents(_declared_classes(folder), divide(folder, annotations, listings))


def _number(element: Element, tag: str, path: str, default: str = "") -> float:
    group, _, name = tag.partition("/")  # a search for a path is many times slower than for a tag
    parent = element.find(group)
    text = (parent is not None and (parent.findtext(name) or "").strip()) or default
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{path}: <{tag}> is {repr(text) if text else 'missing'}, not a number") from None


def _read_box(element: Element, path: str) -> Box:
    if not (name := class_name(element.findtext("name") or "")):
        raise UserError(f"{path}: an <object> has no <name>")
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    if element.find("robndbox") is not None:
        x, y, width, height, angle = (_number(element, f"robndbox/{t}", path) for t in ("cx", "cy", "w", "h", "angle"))
        return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), difficult).turned(angle)
    box = Box(name, tuple(_number(element, f"bndbox/{tag}", path) for tag in _SIDES), difficult)
    if (polygon := element.find("polygon")) is not None:  # Roboflow's <x1>, <y1>...
        return box._replace(outline=[_number(element, f"polygon/{v.tag}", path) for v in polygon if v.tag[0] in "xy"])
    for attribute in element.iter("attribute"):  # CVAT's
        if attribute.findtext("name") == "rotation":
            with blamed_on(path, "VOC"):
                return box.turned(math.radians(float(attribute.findtext("value") or 0)))
    return box


def _declared_classes(folder: Folder) -> list[str]:
    """Those of CVAT's labelmap.txt, whose lines are name:colour:parts:actions."""
    lines = [line for path in folder.ending_in("labelmap.txt") for line in read_lines(path)]
    names = [class_name(line.rsplit(":", 3)[0]) for line in lines if line.count(":") > 2 and line[0] != "#"]
    return [name for name in names if name.lower() not in BACKGROUND_NAMES]
