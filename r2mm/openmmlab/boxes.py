"""Our boxes as mmdet's, so that its transforms can carry them. The geometry stays in ``structures.boxes``."""

from typing import Any

import cv2
import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes, register_box, register_box_converter
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from numpy.typing import ArrayLike
from torch import Tensor

from r2mm.structures import affine
from r2mm.structures.boxes import BOX_TYPES, Boxes, OrientedBoxes, UprightBoxes, rectangles

FLIPS = {"horizontal": (1, 0), "vertical": (0, 1), "diagonal": (1, 1)}


@register_box(name="oriented")
class MMDetOrientedBoxes(BaseBoxes):
    """``tensor`` holds ``OrientedBoxes.values``. As everywhere in mmdet, an ``img_shape`` is (height, width)."""

    box_dim = OrientedBoxes.COLUMNS
    tensor: Tensor

    @property
    def _shapes(self) -> OrientedBoxes:
        return OrientedBoxes(_as_array(self.tensor))

    def _become(self, boxes: OrientedBoxes) -> None:
        self.tensor = torch.from_numpy(boxes.values).to(self.device).view(self.shape)

    @property
    def centers(self) -> Tensor:
        return self.tensor[..., :2]

    @property
    def widths(self) -> Tensor:
        return self.tensor[..., 2]

    @property
    def heights(self) -> Tensor:
        return self.tensor[..., 3]

    @property
    def areas(self) -> Tensor:
        return self.widths * self.heights

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        flipped = np.array(FLIPS[direction])
        self.project_(affine.scaling(1 - 2 * flipped, flipped * (img_shape[1], img_shape[0])))

    def translate_(self, distances: tuple[float, float]) -> None:
        self.project_(affine.scaling(1, distances))

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        self.project_(affine.scaling(scale_factor))

    def rotate_(self, center: tuple[float, float], angle: float) -> None:
        """By degrees, clockwise on screen."""
        self.project_(affine.scaling(1, center) @ affine.turning(-angle) @ affine.scaling(1, np.negative(center)))

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        matrix = _as_array(homography_matrix).astype(float)
        if matrix[2, :2].any() and len(self):
            self._become(OrientedBoxes.around(cv2.perspectiveTransform(self._shapes.corners, matrix)))
        else:
            self._become(self._shapes.moved(matrix / matrix[2, 2]))

    def resize_(self, scale_factor: tuple[float, float]) -> None:
        """Scale each box's own width and height, about its centre."""
        self._become(OrientedBoxes(_as_array(self.tensor) * (1, 1, *scale_factor, 1)))

    def clip_(self, img_shape: tuple[int, int]) -> None:
        self._become(self._shapes.clipped((0, 0, img_shape[1], img_shape[0])))

    def is_inside(self, img_shape: tuple[int, int], all_inside: bool = False, allowed_border: int = 0) -> Tensor:
        window = np.array([0, 0, img_shape[1], img_shape[0]]) + np.array([-1, -1, 1, 1]) * allowed_border
        shares = torch.from_numpy(self._shapes.share_inside(window)).to(self.device).view(self.shape[:-1])
        return shares > (1 - 1e-6 if all_inside else 0)

    def find_inside_points(self, points: Tensor, is_aligned: bool = False) -> Tensor:
        """``(points, boxes)``, or ``(points,)`` where each point has its own box."""
        x, y = ((points if is_aligned else points[:, None]) - self.centers).unbind(-1)
        cos, sin = self.tensor[:, 4].cos(), self.tensor[:, 4].sin()
        return ((x * cos + y * sin).abs() <= self.widths / 2) & ((y * cos - x * sin).abs() <= self.heights / 2)

    @staticmethod
    def overlaps(
        boxes1: BaseBoxes, boxes2: BaseBoxes, mode: str = "iou", is_aligned: bool = False, eps: float = 1e-6
    ) -> Tensor:
        """Polygon overlaps, over the union (``"iou"``) or over the first box (``"iof"``)."""
        a, b = (boxes.convert_to("oriented")._shapes for boxes in (boxes1, boxes2))
        if is_aligned:
            shared, own = rectangles.shared_area(a.values.astype(float), b.values.astype(float)), a.areas
        else:
            shared, own = a.shared_areas(b), a.areas[:, None]
        whole = {"iou": own + b.areas - shared, "iof": own}[mode]
        return torch.from_numpy(shared / whole.clip(min=eps)).to(boxes1.device, torch.float32)

    @staticmethod
    def from_instance_masks(masks: BitmapMasks | PolygonMasks) -> "MMDetOrientedBoxes":
        if isinstance(masks, PolygonMasks):
            outlines: list[Any] = [np.concatenate(parts).reshape(-1, 2) for parts in masks.masks]
        else:
            outlines = [_pixel_corners(mask) for mask in masks.masks]
        return as_mmdet(OrientedBoxes.around(outlines))


def _pixel_corners(mask: np.ndarray) -> ArrayLike:
    if not mask.any():
        return [(0, 0)]
    hull = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8))).reshape(-1, 1, 2)
    return (hull + np.array([(0, 0), (1, 0), (1, 1), (0, 1)])).reshape(-1, 2)


def _as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values.detach().cpu().double().numpy() if isinstance(values, Tensor) else np.asarray(values)


MMDET_TYPES: dict[str, type[BaseBoxes]] = {UprightBoxes.KIND: HorizontalBoxes, OrientedBoxes.KIND: MMDetOrientedBoxes}


def as_mmdet(boxes: Boxes) -> BaseBoxes:
    """A copy, as mmdet's transforms change boxes in place."""
    return MMDET_TYPES[boxes.KIND](boxes.values)


def from_mmdet(boxes: BaseBoxes | np.ndarray | Tensor) -> Boxes:
    """A copy. mmdet's data preprocessors leave bare tensors, whose number of columns tells their kind."""
    values = _as_array(getattr(boxes, "tensor", boxes))
    return {kind.COLUMNS: kind for kind in BOX_TYPES.values()}[values.shape[-1]](values.copy())


@register_box_converter(MMDetOrientedBoxes, HorizontalBoxes)
def _upright_around(values: Tensor) -> Tensor:
    return values.new_tensor(from_mmdet(values).bounds).view(*values.shape[:-1], UprightBoxes.COLUMNS)


@register_box_converter(HorizontalBoxes, MMDetOrientedBoxes)
def _as_oriented(values: Tensor) -> Tensor:
    oriented = OrientedBoxes.around(from_mmdet(values).corners)
    return values.new_tensor(oriented.values).view(*values.shape[:-1], OrientedBoxes.COLUMNS)
