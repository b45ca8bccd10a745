"""Pipeline steps. As in mmdet, an ``img`` of three channels is BGR; any other has its bands in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.registry import TRANSFORMS

from r2mm.data.images import View, open_image
from r2mm.openmmlab.boxes import as_mmdet, from_mmdet
from r2mm.structures.affine import scaling, turning_image
from r2mm.structures.bands import Bands


def bands_from(bands: Mapping | None, intensity: Sequence | None) -> Bands:
    """From a config's two settings. ``intensity`` is one range, or one for each band."""
    described = Bands(**(bands or {}))
    ranges = np.broadcast_to(np.array(intensity, float), (described.count, 2)).tolist() if intensity else ()
    chosen = tuple(described.chosen or ())
    return Bands(described.count, described.channels, chosen or None, tuple(map(tuple, ranges)) or None)


def swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.shape[2] == 3 else image


@TRANSFORMS.register_module()
class LoadImage:
    """Read ``img_path`` as prediction does: with its EXIF orientation, and the run's bands and scaling."""

    def __init__(self, intensity: Sequence | None = None, bands: Mapping | None = None, **settings: Any) -> None:
        self.bands, self.to_float32 = bands_from(bands, intensity), settings.pop("to_float32", False)
        if unknown := [key for key, value in settings.items() if value is not None]:
            raise TypeError(f"r2mm reads a labelled folder's images itself, and cannot obey {unknown[0]}")

    def __call__(self, results: dict) -> dict:
        if results.get("img_path") is None:  # mmdet's inferencers also pass arrays
            return results
        image = swap_red_and_blue(View(open_image(results["img_path"]), self.bands).read())
        image = image.astype(np.float32 if self.to_float32 else image.dtype, copy=image.shape[2] != 3)
        return {**results, "img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


@TRANSFORMS.register_module()
class ScaleHSV:
    """Multiply hue, saturation and value by random factors within 1 ± ``gains``.

    Deep images and other bands have no hue. They share the value's factor, and each band has one like the hue's.
    """

    def __init__(self, gains: Sequence[float] = (0.015, 0.7, 0.4)) -> None:
        self.gains = np.array(gains)

    def __call__(self, results: dict) -> dict:
        image, factors = results["img"], 1 + np.random.uniform(-1, 1, 3) * self.gains
        if image.dtype != np.uint8 or image.shape[2] != 3:
            factors = factors[2] * (1 + np.random.uniform(-1, 1, image.shape[2]) * self.gains[0])
            rows = image.reshape(len(image), -1) * np.tile(factors.astype(np.float32), image.shape[1])
            return {**results, "img": rows.clip(0, 255, out=rows).reshape(image.shape)}
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        cv2.transform(hsv, np.diag(factors), dst=hsv)  # a hue past 180 wraps on the way back
        return {**results, "img": cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, dst=hsv)}


@TRANSFORMS.register_module()
class Reorient:
    """Mirror with probability ``flip``; with ``turns``, also turn by a random multiple of 90°."""

    def __init__(self, flip: float = 0.5, turns: bool = False) -> None:
        self.flip, self.turns = flip, turns

    def __call__(self, results: dict) -> dict:
        image, matrix = results["img"], scaling()
        height, width = image.shape[:2]
        if np.random.rand() < self.flip:
            image, matrix = cv2.flip(image, 1), scaling((-1, 1), (width, 0))
        if self.turns and (quarters := np.random.randint(4)):
            image, matrix = cv2.rotate(image, 3 - quarters), turning_image(90 * quarters, width, height)[0] @ matrix
        boxes = as_mmdet(from_mmdet(results["gt_bboxes"]).moved(matrix))
        return {**results, "img": np.atleast_3d(image), "img_shape": image.shape[:2], "gt_bboxes": boxes}


@TRANSFORMS.register_module()
class PackBoxes:
    """Ends a pipeline whose loader has ``collate_fn=dict(type='collate_boxes')``."""

    def __call__(self, results: dict) -> dict:
        image, boxes = np.ascontiguousarray(results["img"]), from_mmdet(results["gt_bboxes"]).values
        arrays = dict(image=np.atleast_3d(image), boxes=boxes, labels=np.asarray(results["gt_bboxes_labels"], np.int64))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
