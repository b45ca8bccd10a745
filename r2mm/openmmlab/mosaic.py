"""Crop or mosaic, zoom, turn and shift in one step: each image is resampled once, into its part of the output."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from mmdet.registry import TRANSFORMS

from r2mm.data.crops import CropChooser
from r2mm.data.resizing import warp
from r2mm.data.samples import Sample
from r2mm.data.scaled import ScaledImages
from r2mm.errors import UserError
from r2mm.openmmlab.boxes import as_mmdet
from r2mm.openmmlab.transforms import swap_red_and_blue
from r2mm.structures.affine import map_bounds, scaling, turning
from r2mm.structures.bands import GREY, Bands
from r2mm.structures.instances import Instances, joined

_CORNERS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])  # of each image, the one at the mosaic's centre
_CROPS_FROM_A_POOL, _TRIES = 256, 10


def _survivors(objects: Instances, window: np.ndarray) -> Instances:
    """Those that, once cut, have sides over 2 px, an aspect under 100, and a tenth of their area or a big share."""
    cut = objects.shapes.clipped(window)
    short, long = np.sort(cut.sides).T
    enough = short * long > np.minimum(0.1 * objects.shapes.areas, 0.25 * (window[2:] - window[:2]).prod())
    kept = (short > 2) & (long < 100 * short) & enough
    return Instances(cut[kept], objects.labels[kept])


@TRANSFORMS.register_module()
class FastMosaic:
    """Starts a pipeline of ``DetectionFolder``, and reads its own images: whole ones, or crops if that has ``tiling``.

    Args:
        size: The output's side; the config's ``input_size`` fills it in.
        scale: Images are zoomed by 1 ± ``scale``.
        translate: The largest shift of a whole image, as a share of ``size``.
        degrees: The largest turn. By default any for oriented boxes, and none for upright ones.
        mosaic: How often four images are used, and not one.
        mixup: How often two results are blended.
        close_last: Epochs at the end with neither.
    """

    def __init__(
        self,
        size: int | None = None,
        scale: float = 0.5,
        translate: float = 0.1,
        degrees: float | None = None,
        mosaic: float = 1.0,
        mixup: float = 0.0,
        close_last: int = 10,
    ) -> None:
        if size is None or "auto" in (scale, mosaic, close_last):
            raise UserError("this config's input_size and each 'auto' are settled by `r2mm train`: use its config.py")
        if not 0 <= scale < 1:
            raise UserError(f"FastMosaic's scale must be at least 0 and under 1, not {scale}")
        self.size, self.scale, self.translate, self.degrees = size, scale, translate, degrees
        self.mosaic, self.mixup, self.close_last = mosaic, mixup, close_last

    def read_from(self, samples: Sequence[Sample], bands: Bands, tiling: Mapping | None) -> None:
        """The data set calls this once."""
        self.samples = [sample.counted if (sample.crowd | sample.difficult).any() else sample for sample in samples]
        self.bounds = [sample.boxes for sample in self.samples]
        self.crops = CropChooser(self.samples) if tiling else None
        self.scales = np.array([tiling["scale"] if tiling else self.size / max(s.width, s.height) for s in samples])
        sharpest = self.scales * (1 + self.scale if tiling else 1)
        self.images = ScaledImages(self.samples, bands, sharpest, reuse=bool(tiling))

    def _other_image(self, seed: Sequence[int] | None) -> int:
        if not self.crops:
            return np.random.randint(len(self.samples))
        if self.images.all_fit or not seed:
            return self.crops.image()
        return self.crops.image_from_pool((*seed[:-1], seed[-1] // _CROPS_FROM_A_POOL), self.images.recent_count)

    def _placement(self, index: int, cell: np.ndarray, anchor: np.ndarray, corner: Any, zoom: float) -> np.ndarray:
        """The map that puts a crop into ``cell``, or else ``corner`` of the image at ``anchor``."""
        sample, scale = self.samples[index], self.scales[index] * zoom
        degrees = 180 * sample.shapes.TURNS_FREELY if self.degrees is None else self.degrees
        sides = np.array([sample.width, sample.height])
        if self.crops:
            source, target = self.crops.center(index, (cell[2:] - cell[:2]) / 2 / scale), (cell[:2] + cell[2:]) / 2
        else:
            source, target = sides / 2, anchor + (0.5 - corner) * sides * scale
        if not (angle := np.random.uniform(-degrees, degrees)):
            return scaling(scale, target - scale * source)
        return scaling(scale, target) @ turning(angle) @ scaling(1, -source)

    def _paste(self, canvas: np.ndarray, index: int, cell: np.ndarray, matrix: np.ndarray) -> Instances:
        sample = self.samples[index]
        frame = np.array([0, 0, sample.width, sample.height])
        part = map_bounds(matrix, frame).round().reshape(2, 2).clip(cell[:2], cell[2:]).astype(int).ravel()
        seen = map_bounds(np.linalg.inv(matrix), part).reshape(2, 2).clip(0, frame[2:]).ravel()
        if (part[:2] >= part[2:]).any() or (seen[:2] >= seen[2:]).any():
            return Instances(sample.shapes, sample.labels)[:0]
        pixels, to_image = self.images.around(index, seen)
        out = canvas[part[1] : part[3], part[0] : part[2]]
        if self.crops or matrix[0, 1] or out.shape[2] != 3:
            warp(pixels, scaling(1, -part[:2]) @ matrix @ to_image, out, repeat_edge=not matrix[0, 1])
        else:  # resizing whole pixels is faster, and the boxes follow what that does
            step = to_image.diagonal()[:2]
            first, last = (
                (seen[:2] // step).astype(int),
                np.minimum(-(-seen[2:] // step), pixels.shape[1::-1]).astype(int),
            )
            cv2.resize(pixels[first[1] : last[1], first[0] : last[0]], out.shape[1::-1], out)
            factor = out.shape[1::-1] / (last - first)
            matrix = scaling(factor / step, part[:2] - first * factor)
        near = ((self.bounds[index][:, 2:] > seen[:2]) & (self.bounds[index][:, :2] < seen[2:])).all(1)
        return _survivors(Instances(sample.shapes[near].moved(matrix), sample.labels[near]), part)

    def _scene(self, indices: list[int]) -> tuple[np.ndarray, Instances]:
        size, zoom = self.size, np.random.uniform(1 - self.scale, 1 + self.scale)
        canvas = np.full((size, size, self.images.bands.channels), GREY, self.images.dtype)
        anchor = size * np.random.uniform(0.5 - self.translate, 0.5 + self.translate, 2)
        cells, corners = np.array([[0, 0, size, size]]), np.array([[0.5, 0.5]])
        if len(indices) > 1:
            anchor += 0 if self.crops else zoom * size * np.random.uniform(-0.5, 0.5, 2)
            cut, corners = anchor.round().clip(0, size), _CORNERS
            cells = np.hstack([np.where(corners, 0, cut), np.where(corners, cut, size)])
        parts = [
            self._paste(canvas, index, cell, self._placement(index, cell, anchor, corner, zoom))
            for index, cell, corner in zip(indices, cells, corners, strict=True)
        ]
        return canvas, joined(parts)

    def __call__(self, results: dict) -> dict:
        is_open = results.get("epochs_left", np.inf) > self.close_last
        four = is_open and np.random.rand() < self.mosaic

        def others(count: int) -> list[int]:
            return [self._other_image(results.get("seed")) for _ in range(count)]

        for _ in range(_TRIES):
            image, objects = self._scene((others(1) if self.crops else [results["sample_idx"]]) + others(3 * four))
            if len(objects) or (image != GREY).any():  # else all of it is no-data
                break
        if is_open and self.mixup and np.random.rand() < self.mixup:
            (other, more), share = self._scene(others(1 + 3 * four)), np.random.beta(32, 32)
            image = cv2.addWeighted(image, share, other, 1 - share, 0).reshape(image.shape)
            objects = joined([objects, more])
        targets = dict(gt_bboxes=as_mmdet(objects.shapes), gt_bboxes_labels=objects.labels)
        pixels = dict(img=swap_red_and_blue(image), img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return {**results, **targets, **pixels, "gt_ignore_flags": np.zeros(len(objects), bool)}
