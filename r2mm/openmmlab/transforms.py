"""Pipeline steps. As in mmdet, ``img`` is BGR."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from mmdet.registry import TRANSFORMS

from r2mm.data.images import Intensity, read_image
from r2mm.data.turning import turn_boxes
from r2mm.errors import UserError


def require_size(size: int | None) -> int:
    if size is None:
        raise UserError("this config's input_size is applied by `r2mm train`: use the run's config.py")
    return size


@TRANSFORMS.register_module()
class LoadImage:
    """Read ``img_path`` with its EXIF orientation and the run's intensity scaling."""

    def __init__(self, intensity: Intensity | None = None) -> None:
        self.intensity = intensity

    def __call__(self, results: dict) -> dict:
        if results.get("img_path") is None:  # mmdet's inferencers also pass arrays
            return results
        image = cv2.cvtColor(read_image(results["img_path"], self.intensity), cv2.COLOR_RGB2BGR)
        return {**results, "img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


@TRANSFORMS.register_module()
class ScaleHSV:
    """Multiply hue, saturation and value by random factors within 1 ± ``gains``."""

    def __init__(self, gains: Sequence[float] = (0.015, 0.7, 0.4)) -> None:
        self.gains = np.array(gains)

    def __call__(self, results: dict) -> dict:
        table = np.arange(256)[:, None] * (1 + np.random.uniform(-1, 1, 3) * self.gains)
        table[:, 0] %= 180
        hsv = cv2.cvtColor(results["img"], cv2.COLOR_BGR2HSV)
        cv2.LUT(hsv, table.clip(0, 255).astype(np.uint8)[None], dst=hsv)
        return {**results, "img": cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, dst=hsv)}


@TRANSFORMS.register_module()
class Reorient:
    """Mirror with probability ``flip``; with ``turns``, also turn by a random multiple of 90°."""

    def __init__(self, flip: float = 0.5, turns: bool = False) -> None:
        self.flip, self.turns = flip, turns

    def __call__(self, results: dict) -> dict:
        image, boxes = results["img"], results["gt_bboxes"]
        height, width = image.shape[:2]
        if np.random.rand() < self.flip:
            image, boxes = cv2.flip(image, 1), boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
        if self.turns and (quarters := np.random.randint(4)):
            image, boxes = cv2.rotate(image, 3 - quarters), turn_boxes(boxes, quarters, width, height)
        return {**results, "img": image, "img_shape": image.shape[:2], "gt_bboxes": boxes.astype(np.float32)}


@TRANSFORMS.register_module()
class PackBoxes:
    """Ends a pipeline whose loader has ``collate_fn=dict(type='collate_boxes')``."""

    def __call__(self, results: dict) -> dict:
        names = {"image": "img", "boxes": "gt_bboxes", "labels": "gt_bboxes_labels"}
        return {name: torch.as_tensor(getattr(results[key], "tensor", results[key])) for name, key in names.items()}
