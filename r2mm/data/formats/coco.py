"""COCO JSON: one file for each split."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import BACKGROUND_NAMES, Annotation, Box, Contents
from r2mm.data.formats.files import blamed_on, name_of, read_json
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import place_named
from r2mm.data.formats.masks import run_length_outline
from r2mm.data.samples import Sample, relative_path
from r2mm.errors import UserError

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info", "panoptic_", "stuff_")


def read_coco(folder: Folder) -> Contents | None:
    folder.claim([path for path in folder.ending_in(".json") if name_of(path).startswith(_OTHER_TASKS)])
    contents = Contents([], {})
    # Train sets the classes' order.
    for path in sorted(folder.ending_in(".json"), key=lambda path: folder.split_named_by(path) != "train"):
        document = read_json(path, "images", "categories")
        if isinstance(document, dict) and {"images", "annotations"} <= set(document):
            with blamed_on(path, "COCO"):
                _read_document(folder, document, path, contents)
    return contents if contents.splits else None


def _key(identifier: object) -> str:
    """7, 7.0 and "7" are one id."""
    return str(identifier).removesuffix(".0")


def _by_id(entries: list[dict[str, Any]], kind: str, path: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(_key(entry["id"]), entry) != entry:
            raise UserError(f"{path}: two {kind} have the id {entry['id']}")
    return found


def _read_document(folder: Folder, document: dict[str, Any], path: str, contents: Contents) -> None:
    categories = _by_id(document["categories"], "categories", path)
    names = {key: class_name(str(category["name"])) for key, category in categories.items()}
    if any(category["name"] is None for category in categories.values()) or not all(names.values()):
        raise UserError(f"{path}: a category has no name")
    images = _by_id(document["images"], "images", path)
    boxes, used, brushed = defaultdict(list), set(), _brushed_categories(document["annotations"])
    for entry in document["annotations"]:
        category, image = _key(entry["category_id"]), _key(entry["image_id"])
        if category not in names:
            raise UserError(f"{path}: category_id {category} is used but is not among the categories")
        used.add(category)
        if image in images and (box := _read_box(entry, names[category])):
            if box.crowd and category in brushed and isinstance(box.mask, dict):
                folder.note("brush masks marked as crowds, read as objects", path)
                box = box._replace(crowd=False)
            boxes[image].append(box)
        else:
            problem = "with neither box nor polygon" if image in images else "whose image_id names no image"
            folder.note(f"annotations {problem}, left out", f"{name_of(path)} annotation {entry.get('id', '')}")
    annotations = []
    for key, entry in images.items():
        size = float(entry.get("width") or 0), float(entry.get("height") or 0)
        annotations.append(Annotation(entry["file_name"], path, boxes[key], size, image_id=entry["id"]))
    if not document["annotations"] and folder.split_named_by(path) == "test":
        folder.note("test files with no annotations, left out", path)
        annotations = []
    place_named(folder, path, annotations, contents.splits)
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
            contents.category_ids.setdefault(names[key], categories[key]["id"])
    contents.classes.extend(classes)


def _brushed_categories(entries: list[dict[str, Any]]) -> set[str]:
    """Those whose crowds are single objects: CVAT calls each brush mask a crowd, as only those may be run lengths."""
    masks = [entry for entry in entries if isinstance(entry.get("segmentation"), dict) and entry.get("iscrowd")]
    counts = Counter(_key(entry["category_id"]) for entry in masks)
    if not masks or len(masks) == len(entries) or "occluded" in (masks[0].get("attributes") or ()):
        return set(counts)
    totals = Counter(_key(entry["category_id"]) for entry in entries)  # true crowds are few, beside single objects
    return {key for key, count in counts.items() if count > max(1, totals[key] / 2)}


def _read_box(entry: dict[str, Any], name: str) -> Box | None:
    mask, attributes = entry.get("segmentation"), entry.get("attributes")
    outline = []
    if mask and isinstance(mask, list):
        outline = mask if not isinstance(mask[0], list) else mask[0] if len(mask) == 1 else [*chain(*mask)]
    if bbox := entry.get("bbox"):
        if len(bbox) != 4:
            raise ValueError(f"the bbox {bbox} is not [x, y, width, height]")
        left, top, width, height = map(float, bbox)
        corners: tuple[float, ...] = left, top, left + width, top + height
    elif outline := [*map(float, outline)] or run_length_outline(mask):
        corners = Box.around(name, outline).corners
    else:
        return None
    difficult, crowd = bool(int(entry.get("difficult") or 0)), bool(int(entry.get("iscrowd") or 0))
    is_polygon = len(outline) >= 6 and len(outline) % 2 == 0
    box = Box(name, corners, difficult, crowd, float(entry.get("area") or 0), mask, outline if is_polygon else ())
    if isinstance(attributes, dict) and not mask:
        return box.turned(math.radians(float(attributes.get("rotation") or 0)))
    return box


def write_coco(path: Path, classes: Sequence[str], samples: Iterable[Sample]) -> None:
    """Save samples as COCO JSON, with file names relative to its folder and ids from 1. Oriented boxes are polygons."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        name = relative_path(sample.path, path.absolute().parent)
        images.append({"id": image_id, "file_name": name, "width": sample.width, "height": sample.height})
        masks = sample.masks or (sample.corners.reshape(-1, 1, 8).tolist() if sample.shapes.TURNS_FREELY else None)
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
                    **({"segmentation": masks[index]} if masks else {}),
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document), encoding="utf-8")
