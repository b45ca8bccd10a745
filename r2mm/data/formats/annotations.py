"""From what annotation files say to checked samples: the same rules for every layout."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from math import isfinite
from os import SEEK_END
from os.path import getsize
from pathlib import Path
from typing import NamedTuple

from r2mm.data.formats.folder import Folder, name_of
from r2mm.data.images import check_image
from r2mm.data.samples import LabelledImages, Sample
from r2mm.errors import UserError

BACKGROUND_NAMES = {"background", "_background_", "__background__"}
NO_IMAGE = "annotated or listed images that are missing, left out"
ROUNDING = 0.01  # pixels: less than this is an exporter's rounding


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # xyxy
    difficult: bool = False
    crowd: bool = False
    area: float = 0  # 0 where the file gives none
    mask: object = None


@dataclass(slots=True)
class Annotation:
    """What the file `source` says about one image."""

    image: str
    source: str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[float, float] = (0, 0)  # width and height; 0 where the file gives none
    in_fractions: bool = False  # of the image's size


class Contents(NamedTuple):
    """What a reader found. The split None holds the images that belong to no named one."""

    classes: list[str]  # those declared; a box may name others
    splits: dict[str | None, list[Annotation]]


def build_dataset(folder: Folder, layout: str, contents: Contents) -> LabelledImages:
    splits = _settle_splits(folder, contents.splits)
    if not splits:
        raise UserError(f"{folder.root}: no image has {layout.upper()} labels; {'; '.join(folder.problems())}")
    annotations = [annotation for split in splits.values() for annotation in split]
    named = {box.name for annotation in annotations for box in annotation.boxes}
    classes = tuple(dict.fromkeys([*contents.classes, *sorted(named)]))
    numbers = {name: number for number, name in enumerate(classes)}
    data = LabelledImages(folder.root, layout, classes, {name: [] for name in splits})
    errors = []
    for name, split in splits.items():
        for annotation in split:
            try:
                sample = _build_sample(folder, annotation, numbers)
            except UserError as error:
                errors.append(str(error))
                continue
            data.splits[name].append(sample)
            if left_out := len(annotation.boxes) - len(sample.boxes):
                data.without_area[sample.path] = left_out
    if errors:
        raise UserError(errors[0] + (f" (and {len(errors) - 1:,} more such images)" if errors[1:] else ""))
    used = {annotation.image for annotation in annotations}
    for image in folder.images:
        if image not in used:
            folder.note("images with no annotation or in no split, left out", image)
    for name in ("val", "test"):
        for image in _copies(splits.get("train", []), splits.get(name, [])):
            folder.note(f"{name} images that are also in train, which flatters the scores", image)
    data.problems = folder.problems()
    return data


def _settle_splits(folder: Folder, found: dict[str | None, list[Annotation]]) -> dict[str, list[Annotation]]:
    """Train, val and test, each sorted and with no image twice."""
    splits: dict[str, dict[str, Annotation]] = {"train": {}, "val": {}, "test": {}}
    placed: set[str] = set()
    for name in ("train", "val", "test", "trainval", None):
        split = splits.get(name or "train", splits["train"])
        for annotation in found.get(name, []):
            if name not in splits and annotation.image in placed:
                continue  # a list of everything, beside the lists of its parts
            if earlier := split.get(annotation.image):
                if earlier.boxes != annotation.boxes:
                    raise UserError(
                        f"{annotation.source}: {folder.relative(annotation.image)} already has other boxes "
                        f"in {folder.relative(earlier.source)}; keep one annotation of it"
                    )
                folder.note("images given twice, read once", annotation.image)
            elif name is None and placed:
                folder.note("images outside the named splits, added to train", annotation.image)
            split[annotation.image] = annotation
        placed.update(split)
    return {name: [split[image] for image in sorted(split)] for name, split in splits.items() if split}


def _build_sample(folder: Folder, annotation: Annotation, numbers: dict[str, int]) -> Sample:
    header = check_image(annotation.image)
    width, height = header.width, header.height
    if all(annotation.size) and annotation.size != (width, height):
        turned = f" after EXIF orientation {header.orientation}" if header.orientation > 4 else ""
        raise UserError(
            f"{annotation.image} is {width} × {height}{turned}, but {folder.relative(annotation.source)} "
            f"says {annotation.size[0]:g} × {annotation.size[1]:g}, so its boxes may not fit the pixels"
        )
    scale_x, scale_y = (width, height) if annotation.in_fractions else (1, 1)
    kept, corners = [], []
    for box in annotation.boxes:
        if not isfinite(sum(box.corners)):
            raise UserError(f"{annotation.source}: a box of {name_of(annotation.image)} is not finite")
        left, top, right, bottom = box.corners
        if left > right or top > bottom:
            folder.note("boxes with swapped corners, put in order", annotation.image)
            (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
        left, top, right, bottom = left * scale_x, top * scale_y, right * scale_x, bottom * scale_y
        inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if min(inside[2] - inside[0], inside[3] - inside[1]) < ROUNDING:
            folder.note("boxes with no area inside the image, left out", annotation.image)
            continue
        if max(-left, -top, right - width, bottom - height) > ROUNDING:
            folder.note("boxes past the edge, clipped", annotation.image)
        kept.append(box)
        corners.append(inside)
    sample = Sample.of(annotation.image, width, height, corners, [numbers[box.name] for box in kept])
    for index, box in enumerate(kept):
        sample.difficult[index], sample.crowd[index] = box.difficult, box.crowd
        if 0 < box.area <= width * height:
            sample.areas[index] = box.area
    if any(box.mask for box in kept):
        sample.masks = [box.mask for box in kept]
    return sample


def _copies(train: Iterable[Annotation], other: Iterable[Annotation]) -> list[str]:
    """The images of `other` with the same bytes as one in `train`. Cheap tests thin them out first."""

    def middle(path: str) -> int:
        with Path(path).open("rb") as file:
            file.seek(file.seek(0, SEEK_END) // 2)
            return hash(file.read(4096))

    originals, suspects = [item.image for item in train], [item.image for item in other]
    tests: list[Callable[[str], Hashable]] = [getsize, middle, lambda path: hash(Path(path).read_bytes())]
    for test in tests:
        if not suspects:
            break
        ours, theirs = ({path: test(path) for path in paths} for paths in (originals, suspects))
        shared = set(ours.values()) & set(theirs.values())
        originals, suspects = ([path for path in marks if marks[path] in shared] for marks in (ours, theirs))
    return suspects
