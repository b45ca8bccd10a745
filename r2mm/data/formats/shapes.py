"""From the shapes in label files to upright or oriented boxes inside their images."""

from itertools import pairwise

import numpy as np

from r2mm.data.formats.annotations import Annotation, Box
from r2mm.data.formats.files import blamed_on, name_of
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.masks import run_length_outline
from r2mm.data.samples import LabelledImages, Sample
from r2mm.errors import UserError
from r2mm.structures.boxes import Boxes, OrientedBoxes, UprightBoxes

ROUNDING = 0.01  # pixels: less than this is an exporter's rounding
_MAP_SKEW = 0.06  # the tangent of what a change of map projection may turn an upright box by


def _points(annotation: Annotation, box: Box) -> np.ndarray:
    left, top, right, bottom = box.corners
    with blamed_on(annotation.source, "outline"):
        outline = box.outline or run_length_outline(box.mask) or (left, top, right, top, right, bottom, left, bottom)
        points = np.array(outline, float).reshape(-1, 2)
    return points * annotation.size if annotation.in_fractions else points


def holds_rotated_boxes(annotations: list[Annotation]) -> bool:
    """Whether a box is turned. Polygons count only if all of them are rectangles, as rotated boxes are often saved."""

    def edges(annotation: Annotation, box: Box) -> np.ndarray:
        return np.diff(_points(annotation, box)[[0, 1, 2, 3, 0]], axis=0)

    polygons = []
    for annotation in annotations:
        for box in annotation.boxes:
            if box.is_quad and np.abs(edges(annotation, box)).min(1).max() > 2 * ROUNDING:
                return True
            if box.outline and not box.is_quad:
                polygons.append((annotation, box))
    if not polygons or not all(_has_four_corners(box) for _, box in polygons):
        return False
    sides = np.array([edges(*polygon) for polygon in polygons]) @ [1, 1j]
    with np.errstate(invalid="ignore"):
        diagonals = np.abs(sides[:, :2] + sides[:, 1:3])
        flaws = np.maximum(np.abs(sides[:, 0] + sides[:, 2]), np.abs(diagonals[:, 0] - diagonals[:, 1]))
        is_turned = np.abs(np.sin(2 * np.angle(sides))).min(1) > 2 * _MAP_SKEW
        return bool(is_turned.any() and (flaws < 0.1 + 0.05 * diagonals[:, 0]).all())


def _has_four_corners(box: Box) -> bool:
    return len(box.outline) == 8 or (len(box.outline) == 10 and box.outline[:2] == box.outline[8:])


def _without_repeats(folder: Folder, annotation: Annotation) -> list[Box]:
    if len({box.corners for box in annotation.boxes}) == len(annotation.boxes):
        return annotation.boxes
    distinct: dict[tuple, Box] = {}
    for box in annotation.boxes:
        distinct.setdefault((box.name, box.corners, box.crowd, repr(box.mask), frozenset(box.outline)), box)
    if repeats := len(annotation.boxes) - len(distinct):
        folder.note("duplicate boxes, read once", annotation.image, repeats)
    return list(distinct.values())


def build_samples(folder: Folder, annotations: list[Annotation], data: LabelledImages) -> list[Sample]:
    """The boxes of many images are checked at once, as NumPy is slow on a few."""
    lists = [_without_repeats(folder, annotation) for annotation in annotations]
    boxes = [box for own in lists for box in own]
    owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    sizes = np.array([annotation.size * 2 for annotation in annotations], float)[owners]
    corners = np.array([box.corners for box in boxes], float).reshape(-1, 4)
    for owner in owners[~np.isfinite(corners).all(1)]:
        raise UserError(f"{annotations[owner].source}: a box of {name_of(annotations[owner].image)} is not finite")
    corners *= np.where(np.array([item.in_fractions for item in annotations])[owners, None], sizes, 1)
    ordered = np.sort(corners.reshape(-1, 2, 2), 1).reshape(-1, 4)
    inside = ordered.clip(0, sizes)
    crosses = np.abs(inside - ordered).max(1) > ROUNDING
    shapes: Boxes = UprightBoxes(inside)
    if data.box_type == OrientedBoxes.KIND:
        shapes = OrientedBoxes.around([_points(annotations[i], box) for i, box in zip(owners, boxes, strict=True)])
        for size in np.unique(sizes[crosses, :2], axis=0):
            cut = crosses & (sizes[:, :2] == size).all(1)
            shapes.values[cut] = shapes[cut].clipped((0, 0, *size)).values
    has_area = shapes.sides.min(1) >= ROUNDING
    for problem, affected in {
        "boxes with swapped corners, put in order": (ordered != corners).any(1),
        "boxes with no area inside the image, left out": ~has_area,
        "boxes past the edge, clipped": crosses & has_area,
    }.items():
        for owner in owners[affected]:
            folder.note(problem, annotations[owner].image)

    numbers = {name: number for number, name in enumerate(data.classes)}
    boxes, shapes = [box for box, kept in zip(boxes, has_area.tolist(), strict=True) if kept], shapes[has_area]
    labels = np.array([numbers[box.name] for box in boxes], np.int64)
    difficult, crowd = np.array([box.difficult for box in boxes], bool), np.array([box.crowd for box in boxes], bool)
    stated = np.array([box.area for box in boxes], float)
    areas = np.where((stated > 0) & (stated <= sizes[has_area, :2].prod(1)), stated, shapes.areas).astype(np.float32)
    ends = np.searchsorted(owners[has_area], np.arange(len(lists) + 1)).tolist()
    samples = []
    for annotation, given, (start, end) in zip(annotations, lists, pairwise(ends), strict=True):
        own, (width, height) = slice(start, end), map(int, annotation.size)
        masks = [box.mask for box in boxes[own]]
        more = difficult[own], crowd[own], areas[own], masks if any(masks) else None, annotation.image_id
        samples.append(Sample(shapes[own], labels[own], annotation.image, width, height, *more))
        if left_out := len(given) - (end - start):
            data.without_area[annotation.image] = left_out
    return samples
