"""Label images: one number for each object, as Cellpose and StarDist use, or one file for each, as in DSB 2018."""

import os
import re
from collections import defaultdict

import cv2
import numpy as np

from r2mm.data.formats.annotations import UNNAMED, Annotation, Box, Contents
from r2mm.data.formats.files import name_of, parent_of, stem_of
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import by_folder, divide, read_lists
from r2mm.data.formats.masks import mask_outline
from r2mm.data.images import open_image
from r2mm.errors import UserError

_MASK_FOLDER = re.compile(r"(?:^|[-_ ])(masks?|labels?)(?:$|[-_ \d])", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[-_](cp_masks|masks?|labels?)$", re.IGNORECASE)
_BY_PRODUCTS = ("_flows", "_cp_output", "_outlines", "_dP", "_cellprob")  # of Cellpose
_LOSSY = (".jpg", ".jpeg", ".jfif")


def read_label_images(folder: Folder) -> Contents | None:
    masks = [path for path in folder.images if _is_mask(folder, path)]
    if not masks or len(masks) == len(folder.images):
        return None
    photos = folder.without([*masks, *(path for path in folder.images if stem_of(path).endswith(_BY_PRODUCTS))])
    files, singles, orphans = _pair(photos, masks)
    if len(orphans) * 2 > len(masks):  # such as a class called `mask`
        return None
    folder.leave_only(photos.images)
    for path in orphans:
        folder.note_missing(path)
    annotations, scattered = [], []
    for image, paths in files.items():
        if len(paths) > 1 and image not in singles:
            raise UserError(f"{image} has two label images: {paths[0]} and {paths[1]}")
        annotation = Annotation(image, paths[0])
        for path in paths:
            numbers = _read_numbers(path)
            if annotation.size not in ((0, 0), numbers.shape[::-1]):
                raise UserError(f"{path} is not of the same size as {folder.relative(paths[0])}")
            annotation.size = numbers.shape[::-1]
            for mask, left, top in _objects(numbers, image in singles):
                annotation.boxes.append(_box(mask, left, top, folder.box_type == "oriented"))
                if _is_scattered(mask):
                    scattered.append(path)
        annotations.append(annotation)
    _refuse_class_masks(folder, annotations, scattered)
    return Contents([UNNAMED], divide(folder, annotations, read_lists(folder)))


def _is_mask(folder: Folder, path: str) -> bool:
    return bool(_MASK_ENDING.search(stem_of(path))) or any(map(_MASK_FOLDER.search, folder.parts(parent_of(path))))


def _pair(photos: Folder, masks: list[str]) -> tuple[dict[str, list[str]], set[str], list[str]]:
    """Each image's masks, the images with a file for each object, and the masks with no image."""
    files, singles, orphans = defaultdict(list), set(), []
    for parent, paths in by_folder(masks).items():
        home = os.sep.join([str(photos.root), *(p for p in photos.parts(parent) if not _MASK_FOLDER.search(p))])
        split = photos.split_of(paths[0])
        stems = [_MASK_ENDING.sub("", stem_of(path)) for path in paths]
        images: list[str | None] = [None] * len(paths)
        for ending in ("", "_img", "_image"):
            if not all(images):
                found = photos.finder.find_beside(home, [stem + ending for stem in stems], split)
                images = [earlier or image for earlier, image in zip(images, found, strict=True)]
        # id/masks/*.png beside id/images/id.png, or masks/id/*.png beside images/id.png
        if not any(images) and (owner := photos.finder.find_beside(home, [name_of(home)], split)[0]):
            images = [owner] * len(paths)
            singles.add(owner)
        for path, image in zip(paths, images, strict=True):
            (files[image] if image else orphans).append(path)
    return files, singles, orphans


def _read_numbers(path: str) -> np.ndarray:
    """(h, w), with 0 for the background. In a colour image, each colour is a number."""
    if path.lower().endswith(_LOSSY):
        raise UserError(f"{path}: JPEG changes the numbers of a label image; save it as PNG or TIFF")
    raster = open_image(path)
    pixels = np.ma.filled(raster.read(), 0)
    if raster.is_colour and raster.dtype == np.uint8:
        return pixels[..., :3] @ np.array([1, 1 << 8, 1 << 16], np.int32)
    if raster.bands > 1 or (raster.dtype.kind == "f" and (pixels % 1).any()):
        raise UserError(f"{path}: a label image has one band of whole numbers, one for each object")
    return pixels[..., 0]


def _objects(numbers: np.ndarray, is_single: bool) -> list[tuple[np.ndarray, int, int]]:
    """Each object's pixels within its box, and that box's left and top. Negative numbers mark unlabelled ground."""
    if is_single:
        left, top, width, height = cv2.boundingRect(mask := (numbers > 0).view(np.uint8))
        return [(mask[top : top + height, left : left + width], left, top)] if width else []
    from scipy.ndimage import find_objects

    if numbers.dtype.kind != "u" or numbers.itemsize > 2:  # find_objects makes a list as long as the highest number
        numbers = np.searchsorted(np.union1d(numbers[numbers > 0], [0]), numbers)
    places = enumerate(find_objects(numbers), 1)
    return [((numbers[at] == number).view(np.uint8), at[1].start, at[0].start) for number, at in places if at]


def _box(mask: np.ndarray, left: int, top: int, with_outline: bool) -> Box:
    corners = left, top, left + mask.shape[1], top + mask.shape[0]
    return Box(UNNAMED, corners, outline=mask_outline(mask, left, top) if with_outline else ())


def _is_scattered(mask: np.ndarray) -> bool:
    """Whether it has two pieces of some size, which a stray pixel is not."""
    count, pieces = cv2.connectedComponents(mask)
    if count < 3:
        return False
    *_, second, largest = np.sort(np.bincount(pieces.ravel())[1:])
    return bool(second * 10 > largest)


def _refuse_class_masks(folder: Folder, annotations: list[Annotation], scattered: list[str]) -> None:
    counts = [len(annotation.boxes) for annotation in annotations]
    if scattered and (max(counts) == 1 or len(scattered) * 5 > sum(counts)):
        raise UserError(
            f"{scattered[0]}: separate objects share one number, as in a mask of classes; give each object its own"
        )
    for path in scattered:
        folder.note("objects in several pieces, given one box", path)
