"""Pascal VOC: one XML file for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from r2mm.data.formats.annotations import BACKGROUND_NAMES, NO_IMAGE, Annotation, Box, Contents
from r2mm.data.formats.folder import Folder, class_name, name_of, read_bytes, read_lines, stem_of
from r2mm.data.formats.label_files import divide, find_lists, image_of, read_list
from r2mm.errors import UserError


def read_voc(folder: Folder) -> Contents | None:
    found, annotations = False, []
    for path in folder.ending_in(".xml"):
        try:
            root = fromstring(read_bytes(path).lstrip())
        except UserError:
            raise
        except (ParseError, ValueError, LookupError) as error:
            raise UserError(f"{path}: not valid XML: {error}") from None
        if root.tag != "annotation":
            folder.note("XML files that are not Pascal VOC, left out", path)
            continue
        found = True
        if image := _find_image(folder, path, root):
            size = _number(root, "size/width", path, "0"), _number(root, "size/height", path, "0")
            boxes = [_read_box(element, path) for element in root.findall("object")]
            annotations.append(Annotation(image, path, boxes, size))
        else:
            folder.note(NO_IMAGE, path)
    if not found:
        return None
    labelled = {stem_of(annotation.image) for annotation in annotations}
    listings = []
    for path, split in find_lists(folder).items():
        # The labels of VOC2012's test images are not public; the few files there serve other tasks.
        if split == "test" and "VOC2012" in Path(path).parts and not labelled.issuperset(read_lines(path)):
            folder.note("test lists whose labels are not public, left out", path)
        else:
            listings.append(read_list(folder, path, split))
    return Contents(_declared_classes(folder), divide(folder, annotations, listings))


def _find_image(folder: Folder, path: str, root: Element) -> str | None:
    """The XML file's own name counts first, as <filename> goes stale when files are renamed."""
    stated = (root.findtext("filename") or "").strip()
    own = name_of(stated) if stem_of(stated) == stem_of(path) else name_of(path)
    image = image_of(folder, path, str(Path(path).with_name(own)))
    return image or (image_of(folder, path, stated) if stated else None)


def _number(element: Element, tag: str, path: str, default: str = "") -> float:
    text = (element.findtext(tag) or "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{path}: <{tag}> is {repr(text) if text else 'missing'}, not a number") from None


def _read_box(element: Element, path: str) -> Box:
    if not (name := class_name(element.findtext("name") or "")):
        raise UserError(f"{path}: an <object> has no <name>")
    corners = tuple(_number(element, f"bndbox/{tag}", path) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return Box(name, corners, (element.findtext("difficult") or "").strip().lower() in ("1", "true"))


def _declared_classes(folder: Folder) -> list[str]:
    """Those of CVAT's labelmap.txt, whose lines are name:colour:parts:actions."""
    lines = [line for path in folder.ending_in("labelmap.txt") for line in read_lines(path)]
    names = [class_name(line.rsplit(":", 3)[0]) for line in lines if line.count(":") > 2 and line[0] != "#"]
    return [name for name in names if name.lower() not in BACKGROUND_NAMES]
