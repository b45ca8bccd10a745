"""What a label file says, in the terms that all formats share."""

import math
from cmath import rect
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BACKGROUND_NAMES = {"background", "_background_", "__background__"}
UNNAMED = "object"  # the class of objects whose format has none
NO_AREA = "points and lines, which have no box, left out"
_ELLIPSE_POINTS = 64


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # upright xyxy
    difficult: bool = False
    crowd: bool = False
    area: float = 0  # 0 where the file gives none
    mask: object = None  # COCO's `segmentation`
    outline: Sequence[float] = ()  # x, y, x, y...; only where the shape is no upright box
    is_quad: bool = False  # whether the outline is meant as a rotated box, however skewed

    @classmethod
    def around(cls, name: str, outline: Sequence[float], **more: Any) -> "Box":
        if not outline or len(outline) % 2:
            raise ValueError(f"a shape of {name!r} has {len(outline)} coordinates")
        xs, ys = outline[::2], outline[1::2]
        unless_nan = sum(outline) * 0  # which min and max would pass over
        return cls(name, (min(xs) + unless_nan, min(ys), max(xs), max(ys)), outline=outline, **more)

    @classmethod
    def ellipse(cls, name: str, *center_and_radii: float, radians: float = 0) -> "Box":
        x, y, along, across = center_and_radii
        if not radians or along == across:
            return cls(name, (x - along, y - across, x + along, y + across))
        rim = (rect(1, math.tau * step / _ELLIPSE_POINTS) for step in range(_ELLIPSE_POINTS))
        points = (complex(x, y) + complex(p.real * along, p.imag * across) * rect(1, radians) for p in rim)
        return cls.around(name, [value for point in points for value in (point.real, point.imag)])

    def turned(self, radians: float, pivot: complex | None = None) -> "Box":
        """Clockwise on screen, about the centre unless there is a `pivot`."""
        if not radians:
            return self
        if not math.isfinite(radians):
            return self._replace(corners=(math.nan,) * 4)
        left, top, right, bottom = self.corners
        pivot = complex(left + right, top + bottom) / 2 if pivot is None else pivot
        corners = (left, top), (right, top), (right, bottom), (left, bottom)
        points = [pivot + (complex(*corner) - pivot) * rect(1, radians) for corner in corners]
        box = Box.around(self.name, [value for point in points for value in (point.real, point.imag)])
        return self._replace(corners=box.corners, outline=box.outline, is_quad=True)


def join_parts(shapes: Iterable[tuple[Box | None, Hashable]]) -> list[Box]:
    """Polygons and masks of one class and one group are the parts of one object."""
    objects: dict[Hashable, Box] = {}
    for number, (box, group) in enumerate(shapes):
        if box:
            key = (box.name, group) if group is not None and box.outline and not box.is_quad else number
            objects[key] = Box.around(box.name, [*objects[key].outline, *box.outline]) if key in objects else box
    return list(objects.values())


@dataclass(slots=True)
class Annotation:
    """What the file `source` says about one image."""

    image: str
    source: str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[float, float] = (0, 0)  # width and height; 0 where the file gives none
    in_fractions: bool = False  # of the image's size
    image_id: int | str | None = None
    is_assumed: bool = False  # no file speaks of the image, and it is taken to show no object


Splits = dict[str | None, list[Annotation]]  # None holds the images that belong to no named one


@dataclass
class Contents:
    """What a reader found."""

    classes: list[str]  # those declared; a box may name others
    splits: Splits
    category_ids: dict[str, int | str] = field(default_factory=dict)

    @property
    def annotations(self) -> list[Annotation]:
        return [annotation for split in self.splits.values() for annotation in split]
