"""The kinds of box. Nothing outside this package and the heads knows what a box's numbers mean."""

from r2mm.structures.boxes.base import Boxes
from r2mm.structures.boxes.oriented import OrientedBoxes
from r2mm.structures.boxes.upright import UprightBoxes

__all__ = ["BOX_TYPES", "Boxes", "OrientedBoxes", "UprightBoxes"]

BOX_TYPES: dict[str, type[Boxes]] = {kind.KIND: kind for kind in (UprightBoxes, OrientedBoxes)}
