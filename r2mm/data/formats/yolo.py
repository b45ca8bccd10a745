"""YOLO: one text file for each image, of boxes, rotated boxes or polygons, with the class names in another file."""

import os
import re
from collections.abc import Mapping
from functools import cache

from r2mm.data.formats.annotations import Annotation, Box, Contents
from r2mm.data.formats.files import class_name, parent_of, read_lines, read_start, read_text
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import by_folder, divide, find_images, find_lists, read_list
from r2mm.data.formats.yolo_yaml import configured_names, configured_splits, find_config, numbered_names
from r2mm.errors import UserError

_NAME_LISTS = (f"{os.sep}classes.txt", ".names", ".labels")  # labelImg and Label Studio, CVAT, Roboflow
_MAX_FRACTION = 2  # a box may reach past the edge, but more than this is in pixels
_ROW = re.compile(r"\s*\d+(\.0*(e\+00)?)?([ \t]+[-+.\deE]+){4,}[ \t]*([\r\n#]|$)")

Names = Mapping[int, str]


def read_yolo(folder: Folder) -> Contents | None:
    config_path, config = find_config(folder)
    listings = configured_splits(folder, config_path, config)
    lists = find_lists(folder)
    texts = [path for path in folder.ending_in(".txt") if path not in lists and not path.endswith(_NAME_LISTS)]
    if not (config or texts):
        return None
    listings = listings or [read_list(folder, path, split) for path, split in lists.items()]
    images = find_images(folder, texts)
    if not (images or "names" in config):
        return None
    passed_over = _other_versions(folder, texts, images, bool(config))
    name_lists = _name_lists(folder, config_path, config)
    names_at = cache(lambda directory: _nearest(folder, name_lists, directory))
    annotations = []
    for parent, paths in by_folder(texts).items():
        if parent in passed_over:
            folder.note("folders with other versions of the labels, not read", parent)
        elif any(path in images for path in paths) or "labels" in folder.parts(parent):
            folder.claim(paths)
            for path in paths:
                if path in images:
                    boxes = _read_boxes(path, names_at(parent), "kpt_shape" in config)
                    annotations.append(Annotation(images[path], path, boxes, in_fractions=True))
                else:
                    folder.note_missing(path)
    _settle_outlines(folder, annotations)
    used = [names_at(parent) for parent in by_folder(item.source for item in annotations)]
    classes = [names[number] for names in name_lists.values() if names in used for number in sorted(names)]
    if not classes:
        folder.note("folders with no data.yaml or classes.txt, so classes go by number", folder.root.name)
        classes = sorted({box.name for annotation in annotations for box in annotation.boxes}, key=int)
    return Contents(classes, divide(folder, annotations, listings))


def _other_versions(folder: Folder, texts: list[str], images: dict[str, str], has_config: bool) -> set[str]:
    """Folders of text files about images that have YOLO labels elsewhere, such as those they were converted from."""
    folders = by_folder(texts)
    if len(folders) < 2:
        return set()

    def rank(parent: str) -> tuple[bool, bool]:
        first = next((text for text in map(read_start, folders[parent]) if text.strip()), None)
        image = next((images[path] for path in folders[parent] if path in images), "")
        before, found, after = image.rpartition(f"{os.sep}images{os.sep}")
        is_standard = bool(found) and parent == parent_of(f"{before}{os.sep}labels{os.sep}{after}")
        return first is None or bool(_ROW.match(first)), has_config and is_standard

    ranks, best = {parent: rank(parent) for parent in folders}, dict[str, tuple[bool, bool]]()
    for path, image in images.items():
        best[image] = max(ranks[parent_of(path)], best.get(image, (False, False)))
    beaten = {parent_of(path) for path, image in images.items() if ranks[parent_of(path)] < best[image]}
    matched = set(map(parent_of, images))
    return beaten | {p for p in folders if p not in matched and not ranks[p][0] and "labels" in folder.parts(p)}


def _name_lists(folder: Folder, config_path: str, config: dict) -> dict[str, Names]:
    if names := configured_names(config_path, config):
        return {config_path: names}
    lists = {path: dict(enumerate(map(class_name, read_lines(path)))) for path in folder.ending_in(*_NAME_LISTS)}
    return {**lists} or {config_path: numbered_names(config_path, config)}


def _nearest(folder: Folder, name_lists: Mapping[str, Names], directory: str) -> Names:
    """labelImg writes a list into each folder, and their orders may differ."""
    if len(name_lists) == 1:
        return next(iter(name_lists.values()))
    above = directory
    while above:
        if f"{above}{_NAME_LISTS[0]}" in name_lists:
            return name_lists[f"{above}{_NAME_LISTS[0]}"]
        within = [path for path in name_lists if path.startswith(f"{above}{os.sep}")]
        if paths := [path for path in within if parent_of(path) == above] or within:
            if other := next((path for path in paths if name_lists[path] != name_lists[paths[0]]), None):
                raise UserError(
                    f"{directory} has no list of class names, and {folder.relative(paths[0])} and "
                    f"{folder.relative(other)} differ; copy the right one into it as classes.txt"
                )
            return name_lists[paths[0]]
        above = parent_of(above)
    return {}


def _settle_outlines(folder: Folder, annotations: list[Annotation]) -> None:
    """Rows of four points are rotated boxes only if no row has another number of them."""
    if any(box.outline and not box.is_quad for annotation in annotations for box in annotation.boxes):
        for annotation in annotations:
            annotation.boxes = [box._replace(is_quad=False) if box.is_quad else box for box in annotation.boxes]
            if count := sum(bool(box.outline) for box in annotation.boxes):
                folder.note("polygons, read as their boxes", annotation.source, count)


def _read_boxes(path: str, names: Names, has_keypoints: bool) -> list[Box]:
    boxes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                boxes.append(_read_box(fields[:5] if has_keypoints else fields, names))
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}") from None
    return boxes


def _read_box(fields: list[str], names: Names) -> Box:
    number, *values = map(float, fields)
    if not number.is_integer() or number < 0 or (names and int(number) not in names):
        raise ValueError(f"class {fields[0]} is not among the {len(names)} names, which are numbered from 0")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{len(fields)} values, but a line is `class x y width height`, or a class and its corners")
    if max(values) > _MAX_FRACTION:
        raise ValueError(f"{max(values):g} is not a fraction of the image's size; are these pixels?")
    name = names[int(number)] if names else str(int(number))
    if len(values) > 4:
        return Box.around(name, values, is_quad=len(values) == 8)
    x, y, width, height = values
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
