"""YOLO: one text file for each image, with the class names in data.yaml or a list."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from r2mm.data.formats.annotations import NO_IMAGE, Annotation, Box, Contents
from r2mm.data.formats.folder import Folder, class_name, name_of, parent_of, read_lines, read_text
from r2mm.data.formats.label_files import Listing, divide, find_lists, image_of, read_list
from r2mm.data.samples import split_named
from r2mm.errors import UserError

_NAME_LISTS = (f"{os.sep}classes.txt", ".names", ".labels")  # labelImg and Label Studio, CVAT, Roboflow
_MAX_YAML_BYTES = 5_000_000
_MAX_FRACTION = 2  # a box may reach past the edge, but more than this is in pixels

Names = Mapping[int, str]


def read_yolo(folder: Folder) -> Contents | None:
    config_path, config = _find_config(folder)
    listings = _configured_splits(folder, config_path, config)
    lists = find_lists(folder)
    name_lists: dict[str, Names] = {
        parent_of(path): dict(enumerate(map(class_name, read_lines(path)))) for path in folder.ending_in(*_NAME_LISTS)
    }
    if config:
        name_lists = {parent_of(config_path): _configured_names(config_path, config)}
    texts = [path for path in folder.ending_in(".txt") if path not in lists and not path.endswith(_NAME_LISTS)]
    images = {path: image_of(folder, path, path) for path in texts}
    label_folders = {parent_of(path) for path, image in images.items() if image}
    if not (config or label_folders):
        return None
    annotations = []
    for path, image in images.items():
        if image:
            boxes = _read_boxes(folder, path, _nearest(name_lists, path), "kpt_shape" in config)
            annotations.append(Annotation(image, path, boxes, in_fractions=True))
        elif parent_of(path) in label_folders or "labels/" in folder.relative(path):
            folder.note(NO_IMAGE, path)
    classes = [names[number] for names in name_lists.values() for number in sorted(names)]
    if not classes:
        folder.note("folders with no data.yaml or classes.txt, so classes go by number", folder.root.name)
        classes = sorted({box.name for annotation in annotations for box in annotation.boxes}, key=int)
    listings = listings or [read_list(folder, path, split) for path, split in lists.items()]
    return Contents(classes, divide(folder, annotations, listings))


def _nearest(name_lists: Mapping[str, Names], path: str) -> Names:
    """labelImg writes a list into each folder, and their orders may differ."""
    if parent_of(path) in name_lists:
        return name_lists[parent_of(path)]
    nearest = max(name_lists, key=lambda parent: len(os.path.commonpath([parent, path])), default="")
    return name_lists.get(nearest, {})


def _find_config(folder: Folder) -> tuple[str, dict[str, Any]]:
    configs = {}
    for path in folder.ending_in(".yaml", ".yml"):
        text = read_text(path, _MAX_YAML_BYTES)
        try:
            # This loader builds only text, lists and dicts, so classes called `no` or `01` keep their names.
            config = yaml.load(text, yaml.BaseLoader) if "names" in text else None
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(config, dict) and "names" in config:
            configs[path] = config
    if len(configs) > 1:
        first, second, *_ = map(folder.relative, configs)
        raise UserError(f"{folder.root} has both {first} and {second}; give the path of the one to use")
    return next(iter(configs.items()), ("", {}))


def _configured_names(path: str, config: dict[str, Any]) -> Names:
    names = config["names"]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(n.isdecimal() and isinstance(v, str) for n, v in names.items()):
        raise UserError(f"{path}: `names` must be a list of names, or numbers with their names")
    if config.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: `nc` is not the number of names, which is {len(names)}")
    return {int(number): class_name(name) for number, name in names.items()}


def _configured_splits(folder: Folder, path: str, config: dict[str, Any]) -> list[Listing]:
    listings = []
    for key, entries in config.items():
        if not (split := split_named(key)):
            continue
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(f"{path}: `{key}` must be a path or a list of paths")
            if entry in ("", "null", "~"):
                continue
            place = _locate(Path(path).parent, config.get("path"), entry)
            if place is None and split == "train":
                raise UserError(f"{path}: `{key}` is {entry}, which does not exist")
            if place is None:
                folder.note(f"splits in {name_of(path)} that do not exist, left out", entry)
                continue
            if not place.is_relative_to(folder.root):
                _add_outside(folder, place)
            if place.is_file():
                listings.append(read_list(folder, str(place), split))
            else:
                images = [image for image in folder.images if image.startswith(f"{place}{os.sep}")]
                listings.append((split, str(place), images))
    return listings


def _locate(home: Path, base: object, entry: str) -> Path | None:
    """Where a path in data.yaml leads. Its start is often stale: Roboflow writes ../train/images."""
    entry = entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    stated = home / (base if isinstance(base, str) else "").replace("\\", "/") / entry
    tails = [home.joinpath(*parts[start:]) for start in range(len(parts))]
    # A bare `images` at the end of a longer path could be any split's, so it comes last.
    places = [*tails[: max(len(tails) - 1, 1)], stated, *tails]
    return next((Path(os.path.normpath(place)) for place in places if place.exists()), None)


def _add_outside(folder: Folder, place: Path) -> None:
    """List a split that lies outside the folder, and the `labels` that mirror its `images`."""
    images = place if place.is_dir() else place.parent
    before, found, after = f"{images.as_posix()}/".rpartition("/images/")
    folder.add(images)
    if found and (labels := Path(before, "labels", after)).is_dir():
        folder.add(labels)


def _read_boxes(folder: Folder, path: str, names: Names, has_keypoints: bool) -> list[Box]:
    boxes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                boxes.append(_read_box(fields[:5] if has_keypoints else fields, names))
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}") from None
            if len(fields) > 5:
                folder.note("polygons or poses, read as their boxes", path)
    return boxes


def _read_box(fields: list[str], names: Names) -> Box:
    number, *values = map(float, fields)
    if not number.is_integer() or number < 0 or (names and int(number) not in names):
        raise ValueError(f"class {fields[0]} is not among the {len(names)} names, which are numbered from 0")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{len(fields)} values, but a line is `class x y width height` or a polygon")
    if max(values) > _MAX_FRACTION:
        raise ValueError(f"{max(values):g} is not a fraction of the image's size; are these pixels?")
    if len(values) == 4:
        x, y, width, height = values
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Box(names[int(number)] if names else str(int(number)), corners)
