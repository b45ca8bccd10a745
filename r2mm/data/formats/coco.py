"""COCO JSON: one file for each split."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from r2mm.data.formats.annotations import BACKGROUND_NAMES, NO_IMAGE, Annotation, Box, Contents
from r2mm.data.formats.folder import MAX_JSON_BYTES, Folder, class_name, name_of, read_text, stem_of
from r2mm.data.samples import Sample, relative_path, split_named
from r2mm.errors import UserError

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info", "panoptic_", "stuff_")


def read_coco(folder: Folder) -> Contents | None:
    paths = [path for path in folder.ending_in(".json") if not name_of(path).startswith(_OTHER_TASKS)]
    splits = {path: split_named(stem_of(path), strict=False) or folder.split_of(path) for path in paths}
    contents = Contents([], defaultdict(list))
    for path in sorted(paths, key=lambda path: splits[path] != "train"):  # train sets the classes' order
        if (document := _load(path)) is None:
            continue
        try:
            classes, annotations = _read_document(folder, document, path, splits[path])
        except UserError:
            raise
        except KeyError as error:
            raise UserError(f"{path}: an entry has no {error}") from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path}: not valid COCO: {error}") from None
        contents.classes.extend(classes)
        contents.splits.setdefault(splits[path], [])
        for annotation in annotations:
            contents.splits[splits[path] or folder.split_of(annotation.image)].append(annotation)
    return contents if contents.splits else None


def _load(path: str) -> dict[str, Any] | None:
    """The file's content, or None if it is JSON of another kind."""
    text = read_text(path, MAX_JSON_BYTES)
    if text.strip() and '"images"' not in text and '"categories"' not in text:
        return None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None
    return document if isinstance(document, dict) and {"images", "annotations"} <= set(document) else None


def _key(identifier: object) -> str:
    """7, 7.0 and "7" are one id."""
    return str(identifier).removesuffix(".0")


def _by_id(entries: list[dict[str, Any]], kind: str, path: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(_key(entry["id"]), entry) != entry:
            raise UserError(f"{path}: two {kind} have the id {entry['id']}")
    return found


def _read_document(
    folder: Folder, document: dict[str, Any], path: str, split: str | None
) -> tuple[list[str], list[Annotation]]:
    categories = _by_id(document["categories"], "categories", path)
    names = {key: class_name(category["name"]) for key, category in categories.items()}
    if any(category["name"] is None for category in categories.values()) or not all(names.values()):
        raise UserError(f"{path}: a category has no name")
    images = _by_id(document["images"], "images", path)
    boxes, used = defaultdict(list), set()
    for entry in document["annotations"]:
        category, image = _key(entry["category_id"]), _key(entry["image_id"])
        where = f"{name_of(path)} annotation {entry.get('id', '')}"
        if category not in names:
            raise UserError(f"{path}: category_id {category} is used but is not among the categories")
        used.add(category)
        if image not in images:
            folder.note("boxes whose image_id names no image, left out", where)
        elif box := _read_box(entry, names[category]):
            boxes[image].append(box)
        else:
            folder.note("annotations with neither box nor polygon, left out", where)
    annotations = []
    for key, entry in images.items():
        if image_path := folder.find_image(entry["file_name"], path, split):
            size = float(entry.get("width") or 0), float(entry.get("height") or 0)
            annotations.append(Annotation(image_path, path, boxes[key], size))
        else:
            folder.note(NO_IMAGE, entry["file_name"])
    if not document["annotations"] and split == "test":
        folder.note("test files with no annotations, left out", path)
        annotations = []
    parents = {category.get("supercategory") for category in categories.values()}
    classes = []
    for key in sorted(categories, key=lambda key: (len(key), key)):
        # Roboflow puts the project's name first, as the parent of all real categories.
        is_project = key == "0" and names[key] in parents and categories[key].get("supercategory") == "none"
        if key not in used and (is_project or names[key].lower() in BACKGROUND_NAMES):
            folder.note("placeholder categories, not taken as classes", names[key])
        elif names[key] in classes:
            folder.note("categories with the same name, merged", names[key])
        else:
            classes.append(names[key])
    return classes, annotations


def _read_box(entry: dict[str, Any], name: str) -> Box | None:
    mask = entry.get("segmentation")
    if bbox := entry.get("bbox"):
        if len(bbox) != 4:
            raise ValueError(f"the bbox {bbox} is not [x, y, width, height]")
        left, top, width, height = map(float, bbox)
        corners = left, top, left + width, top + height
    elif isinstance(mask, list) and any(mask):
        xs, ys = ([float(value) for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
        corners = min(xs), min(ys), max(xs), max(ys)
    else:
        return None
    difficult, crowd = (bool(int(entry.get(flag) or 0)) for flag in ("difficult", "iscrowd"))
    return Box(name, corners, difficult, crowd, float(entry.get("area") or 0), mask)


def write_coco(path: Path, classes: Sequence[str], samples: Iterable[Sample]) -> None:
    """Save samples as COCO JSON, with file names relative to its folder and ids from 1."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        name = relative_path(sample.path, path.absolute().parent)
        images.append({"id": image_id, "file_name": name, "width": sample.width, "height": sample.height})
        for index, (left, top, right, bottom) in enumerate(sample.boxes.tolist()):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(sample.labels[index]) + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": float(sample.areas[index]),
                    "iscrowd": int(sample.crowd[index]),
                    "difficult": int(sample.difficult[index]),
                    **({"segmentation": sample.masks[index]} if sample.masks else {}),
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document), encoding="utf-8")
