"""``Detector``: the one path from an image to its objects, for prediction, validation and testing alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from r2mm.data.images import View
from r2mm.data.resizing import letterbox
from r2mm.data.windows import windows
from r2mm.errors import UserError
from r2mm.inference.detections import Detections
from r2mm.inference.predictors import Plane, Predictor, Source, ahead, batched
from r2mm.inference.scale import Scale, find_scale, known_scale
from r2mm.inference.selection import Counting, Selection
from r2mm.inference.tiles import merge_tiles
from r2mm.models.heads.boxes import nms_settings
from r2mm.structures.affine import scaling
from r2mm.structures.boxes import BOX_TYPES
from r2mm.structures.thresholds import Thresholds

MAX_WINDOW = 6144  # image pixels that are read at once from a scene
MAX_SCALE = 16
PROBE_SIDE, PROBES_A_SIDE, PROBED_OBJECTS = 320, 3, 5


@dataclass
class Tile:
    window: np.ndarray
    canvas: np.ndarray | None  # None if the window has no data
    to_image: np.ndarray


@dataclass
class Job:
    """An image that is ready as one tile, or else still to be read."""

    plane: Plane
    scale: Scale | None
    tile: Tile | None = None
    view: View | None = None


def _check(name: str, value: Any, low: float, high: float) -> None:
    if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
        raise UserError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


class Detector(Predictor[Detections]):
    """Finds each object once, however many there are. See ``Predictor`` for the other arguments.

    Args:
        min_score: For every class. By default each has the threshold that training fitted, or else 0.25.
        iou: The overlap above which two boxes are one object. By default as fitted.
        scale: The network's pixels for each of the image's. By default it is worked out for each image.
    """

    TASK = "detect"

    def __init__(
        self,
        model: Any,
        *args: Any,
        min_score: float | None = None,
        iou: float | None = None,
        scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        _check("min_score", min_score, 0, 1)
        _check("iou", iou, 0, 1)
        _check("scale", scale, 1e-4, MAX_SCALE)
        super().__init__(model, *args, **kwargs)
        self.min_score, self.iou, self.scale = min_score, iou, scale

    @property
    def thresholds(self) -> Thresholds:
        """Those in use."""
        configured = nms_settings(self.card.model.get("test_cfg"), refuse=False)[1]
        own = self.card.thresholds or replace(Thresholds.default(len(self.classes)), iou=configured)
        scores = own.scores if self.min_score is None else (self.min_score,) * len(self.classes)
        return Thresholds(scores, own.iou if self.iou is None else self.iou)

    @property
    def has_candidates(self) -> bool:
        """Whether the network leaves NMS to us."""
        return not hasattr(self.run, "set_limits")

    def stream(self, sources: Iterable[Source]) -> Iterator[Detections | UserError]:
        results = self.select(sources, [Counting(self.thresholds)])
        return (result if isinstance(result, UserError) else result[0] for result in results)

    def select(self, sources: Iterable[Source], ways: Sequence[Selection]) -> Iterator[list[Detections] | UserError]:
        """As ``stream``, but with a result for each way of selecting, from one pass through the network."""
        return self._stream(sources, partial(self._predict, ways))

    def _prepare(self, view: View, plane: Plane) -> Job:
        size = view.width, view.height
        given = Scale(self.scale, "as it was given") if self.scale else None
        scale = given or known_scale(self.card.input, *size, self.card.input.pixel_size and view.raster.pixel_size)
        if scale and len(grid := self._windows(view, scale.value)[0]) == 1:
            return Job(plane, scale, self._tile(view, scale.value, grid[0]))
        return Job(plane, scale, view=view)

    def _windows(self, view: View, scale: float) -> tuple[np.ndarray, float]:
        """The tiles' windows and their overlap, in the image's pixels."""
        described = self.card.input
        side = math.floor(max(described.tile, described.size) / scale + 1e-6)
        if view.raster.is_windowed:
            side = min(side, max(MAX_WINDOW, math.ceil(described.size / scale)))
        overlap = min(described.overlap / scale, side / 2)
        return windows(view.width, view.height, side, overlap), overlap

    def _tile(self, view: View, scale: float, window: np.ndarray) -> Tile:
        if (pixels := view.read_if_any(tuple(window.tolist()))) is None:
            return Tile(window, None, scaling())
        canvas, to_canvas = letterbox(pixels, scale, self.card.exact, self.card.input.multiple)
        return Tile(window, canvas, scaling(1, window[:2]) @ np.linalg.inv(to_canvas))

    def _predict(self, ways: Sequence[Selection], jobs: list[Job]) -> list[list[Detections] | UserError]:
        whole = iter(self._detect([job.tile for job in jobs if job.tile], ways))
        results: list[list[Detections] | UserError] = []
        for job in jobs:
            (view, job.view), scale = (job.view, None), job.scale  # a large image is let go as soon as it is done
            try:
                if view is None:
                    found = next(whole)
                else:
                    scale = scale or find_scale(self.card.input, view.width, view.height, partial(self._evidence, view))
                    found = self._in_tiles(view, scale.value, ways)
            except UserError as error:
                results.append(error)
                continue
            value, reason = scale or Scale(1)
            facts = dict(classes=self.classes, scale=value, scale_reason=reason, plane=job.plane, bands=self.bands)
            results.append([replace(one, **facts) for one in found])  # type: ignore[arg-type]
        return results

    def _each_tile(self, view: View, scale: float, grid: np.ndarray, ways: Sequence[Selection]) -> Iterator[list]:
        count = max(int(self.batch_pixels / ((grid[0, 2:] - grid[0, :2]).prod() * scale**2)), 1)
        for tiles in batched(ahead(partial(self._tile, view, scale), grid, count), count):
            yield from self._detect(tiles, ways)

    def _in_tiles(self, view: View, scale: float, ways: Sequence[Selection]) -> list[Detections]:
        (grid, overlap), found = self._windows(view, scale), []
        for one in self._each_tile(view, scale, grid, ways):
            found.append(one)
            if self.progress and len(grid) > 1:
                self.progress(len(found), len(grid))
        return [
            merge_tiles([one[i] for one in found], grid, overlap, scale, way.BY_CLASS) for i, way in enumerate(ways)
        ]

    def _evidence(self, view: View, scale: float) -> float:
        """The mean of the best scores in a few windows, none of them of an object that its window cuts."""
        side = math.ceil(max(self.card.input.size, PROBE_SIDE) / scale - 1e-6)
        grid = windows(view.width, view.height, side, 0, PROBES_A_SIDE)
        way = Counting(Thresholds((0.05,) * len(self.classes), 0.5), PROBED_OBJECTS * 20)
        best = [one.scores[:PROBED_OBJECTS] for (one,) in self._each_tile(view, scale, grid, [way])]
        return float(np.sort(np.concatenate(best))[-PROBED_OBJECTS:].sum() / PROBED_OBJECTS)

    def _detect(self, tiles: list[Tile], ways: Sequence[Selection]) -> list[list[Detections]]:
        """For each tile and each way, what it shows, in the image's pixels."""
        kind, least = BOX_TYPES[self.card.box_type], min(way.min_score for way in ways)
        candidates = [(kind(), np.empty((0, len(self.classes)), np.float32))] * len(tiles)
        if hasattr(self.run, "set_limits"):
            self.run.set_limits(least, max(way.limit or 0 for way in ways) if all(w.limit for w in ways) else None)
        # Only equal shapes share a batch: further padding would make a result depend on its neighbours.
        by_shape = defaultdict(dict)  # type: ignore[var-annotated]
        for index, tile in enumerate(tiles):
            if tile.canvas is not None:
                by_shape[tile.canvas.shape][index] = tile.canvas
        for canvases in by_shape.values():
            for index, boxes, scores in zip(canvases, *self.run(np.stack(list(canvases.values()))), strict=True):
                likely = scores.amax(1) > least
                candidates[index] = kind(boxes[likely].cpu().numpy()), scores[likely].cpu().numpy()
        return [
            [way(*own).moved(tile.to_image).clipped(tile.window) for way in ways]
            for tile, own in zip(tiles, candidates, strict=True)
        ]
