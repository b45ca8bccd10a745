"""YOLO: one text file for each image, of boxes, rotated boxes or polygons, with the class names in another file."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import Annotation, Box, Contents
from r2mm.data.formats.dota import looks_like_dota
from r2mm.data.formats.files import parent_of, read_lines, read_rows
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import by_folder, divide, find_images, find_lists, first_text, read_list
from r2mm.data.formats.unread import format_of_text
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
    starts = {parent: first_text(paths) for parent, paths in by_folder(images).items()}
    foreign = {p for p, text in starts.items() if looks_like_dota(p, text) or format_of_text(".txt", text)}
    if not (starts.keys() - foreign or ("names" in config and not foreign)):
        return None
    passed_over = foreign | _other_versions(folder, texts, images, starts, bool(config))
    name_lists = _name_lists(folder, config_path, config)
    names_at = _nearest(folder, name_lists)
    annotations = []
    for parent, paths in by_folder(texts).items():
        if parent in passed_over:
            folder.note("folders with other versions of the labels, not read", parent)
        elif any(path in images for path in paths) or "labels" in folder.parts(parent):
            folder.claim(paths)
            for path in paths:
                if path in images:
                    boxes = read_rows(path, partial(_read_box, names_at(parent), "kpt_shape" in config))
                    annotations.append(Annotation(images[path], path, boxes, in_fractions=True))
                else:
                    folder.note_missing(path)
    _settle_outlines(folder, annotations)
    used = {id(names_at(parent)) for parent in by_folder(item.source for item in annotations)}
    classes = [names[number] for names in name_lists.values() if id(names) in used for number in sorted(names)]
    if not classes:
        folder.note("folders with no data.yaml or classes.txt, so classes go by number", folder.root.name)
        classes = sorted({box.name for annotation in annotations for box in annotation.boxes}, key=int)
    return Contents(classes, divide(folder, annotations, listings))


def _other_versions(
    folder: Folder, texts: list[str], images: dict[str, str], starts: dict[str, str], has_config: bool
) -> set[str]:
    """Folders of text files about images that have YOLO labels elsewhere, such as those they were converted from."""

    def rank(parent: str, image: str) -> tuple[bool, bool]:
        before, found, after = image.rpartition(f"{os.sep}images{os.sep}")
        is_standard = bool(found) and parent == parent_of(f"{before}{os.sep}labels{os.sep}{after}")
        return not starts[parent] or bool(_ROW.match(starts[parent])), has_config and is_standard

    ranks = {parent: rank(parent, images[paths[0]]) for parent, paths in by_folder(images).items()}
    best: dict[str, tuple[bool, bool]] = {}
    for path, image in images.items():
        best[image] = max(ranks[parent_of(path)], best.get(image, (False, False)))
    beaten = {parent_of(path) for path, image in images.items() if ranks[parent_of(path)] < best[image]}
    apart = {p: paths for p, paths in by_folder(texts).items() if p not in ranks and "labels" in folder.parts(p)}
    return beaten | {parent for parent, paths in apart.items() if not _ROW.match(first_text(paths))}


def _name_lists(folder: Folder, config_path: str, config: dict) -> dict[str, Names]:
    if names := configured_names(config_path, config):
        return {config_path: names}
    lists = {path: dict(enumerate(map(class_name, read_lines(path)))) for path in folder.ending_in(*_NAME_LISTS)}
    return {**lists} or {config_path: numbered_names(config_path, config)}


def _nearest(folder: Folder, name_lists: Mapping[str, Names]) -> Callable[[str], Names]:
    """The names for a folder of labels. labelImg writes a list into each, and their orders may differ."""
    below = defaultdict(list)
    for path in name_lists:
        for above in Path(path).parents:
            below[above].append(path)

    @cache
    def names_at(directory: str) -> Names:
        if len(name_lists) == 1:
            return next(iter(name_lists.values()))
        return names_below(next(above for above in Path(directory, "_").parents if above in below))

    @cache
    def names_below(above: Path) -> Names:
        first, *others = [path for path in below[above] if Path(path).parent == above] or below[above]
        if other := next((path for path in others if name_lists[path] != name_lists[first]), None):
            raise UserError(
                f"{folder.root}: {folder.relative(first)} and {folder.relative(other)} name different classes, and "
                "some labels lie as near to both; remove one, or put a classes.txt into each folder of labels"
            )
        return name_lists[first]

    return names_at


def _settle_outlines(folder: Folder, annotations: list[Annotation]) -> None:
    """Rows of four points are rotated boxes only if no row has another number of them."""
    if any(box.outline and not box.is_quad for annotation in annotations for box in annotation.boxes):
        for annotation in annotations:
            annotation.boxes = [box._replace(is_quad=False) if box.is_quad else box for box in annotation.boxes]
            if count := sum(bool(box.outline) for box in annotation.boxes):
                folder.note("polygons, read as their boxes", annotation.source, count)


def _read_box(names: Names, has_keypoints: bool, fields: list[str]) -> Box:
    fields = " ".join(fields).partition("#")[0].split()[: 5 if has_keypoints else None]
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
