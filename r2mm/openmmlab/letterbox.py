"""The pipeline step that centres an image on the network's canvas, and the way back for its boxes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mmdet.registry import TRANSFORMS

from r2mm.data.resizing import letterbox
from r2mm.errors import UserError
from r2mm.openmmlab.boxes import from_mmdet
from r2mm.structures.affine import scaling

FLIPPED_AXES = {"horizontal": (True, False), "vertical": (False, True), "diagonal": (True, True)}


class CenteredScale(tuple):
    """mmdet's ``scale_factor``, which also knows the margins.

    It is the one key that every pipeline keeps, and the shapes beside it are the same after ``Resize`` and ``Pad``.
    """

    margins: np.ndarray  # left and top, then right and bottom
    was_flipped: bool


def to_original(meta: Mapping) -> np.ndarray:
    """The map from the network's input to the image. As in mmdet, a flip is left for its caller to undo."""
    scale, margin = meta["scale_factor"], np.zeros(2)
    if isinstance(scale, CenteredScale):
        flipped_since = meta.get("flip") and not scale.was_flipped
        margin = np.where(FLIPPED_AXES[meta["flip_direction"]] if flipped_since else False, *scale.margins[::-1])
    return np.linalg.inv(scaling(tuple(scale)[:2], margin))


def _moved(boxes: Any, matrix: np.ndarray) -> Any:
    """An array of boxes, or one of mmdet's box types."""
    moved = from_mmdet(boxes).moved(matrix).values
    return type(boxes)(moved) if hasattr(boxes, "tensor") else moved


@TRANSFORMS.register_module()
class Letterbox:
    """Bring the long side to ``size``, or scale by a fixed ``scale``, and pad both sides equally."""

    def __init__(self, size: int | None = None, exact: bool = False, scale: float | None = None) -> None:
        if size is None and scale is None:
            raise UserError("this config's input_size is applied by `r2mm train`: use the run's config.py")
        self.size, self.exact, self.scale = size, exact, scale

    def __call__(self, results: dict) -> dict:
        if dense := [key for key in ("gt_masks", "gt_seg_map") if results.get(key) is not None]:
            raise UserError(f"Letterbox cannot move {dense[0]}: use mmdet's Resize and Pad")
        height, width = results["img"].shape[:2]
        image, matrix = letterbox(results["img"], self.scale or self.size / max(height, width), self.exact)
        factors, margin = matrix.diagonal()[:2], matrix[:2, 2]
        scale = CenteredScale((factors * results.get("scale_factor", 1)).tolist())
        scale.margins = np.stack([margin, image.shape[1::-1] - factors * (width, height) - margin])
        scale.was_flipped = bool(results.get("flip"))
        homography = (matrix @ results.get("homography_matrix", np.eye(3))).astype(np.float32)
        changes = dict(img=image, img_shape=image.shape[:2], scale_factor=scale, homography_matrix=homography)
        changes["margin"] = tuple(margin.tolist())  # for a pipeline that lists it in its meta_keys
        if results.get("gt_bboxes") is not None:
            changes["gt_bboxes"] = _moved(results["gt_bboxes"], matrix)
        return {**results, **changes}
