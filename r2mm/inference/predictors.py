"""``Detector`` and ``Classifier``: from files or arrays to results, in batches and in constant memory."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import batched_nms

from r2mm.checkpoints.files import ModelCard
from r2mm.data.images import as_rgb, list_images, read_image
from r2mm.data.resizing import Placement, center_crop, letterbox, with_channels
from r2mm.data.tiles import windows
from r2mm.errors import UserError
from r2mm.inference.detections import Detections
from r2mm.inference.runtimes import MMDetRuntime, Runtime, open_model
from r2mm.inference.tiles import merge_tiles
from r2mm.machine import cores
from r2mm.models.heads.boxes import nms_settings
from r2mm.structures.boxes import UprightBoxes

# A path, an RGB or grey array, a PIL image, or a function that gives one of them.
Source = str | Path | np.ndarray | Image | Callable[[], Any]
Result = TypeVar("Result")
PIXELS_PER_BATCH = {"cpu": 640**2, "cuda": 32 * 640**2}


def suppress(
    boxes: Tensor, scores: Tensor, min_score: float, iou: float, limit: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Multi-label, class-wise NMS for one image: boxes, scores and labels, best first."""
    points, labels = (scores > min_score).nonzero(as_tuple=True)
    scores = scores[points, labels]
    if limit and len(scores) > 100 * limit:  # only the best can reach the limit
        scores, best = scores.topk(100 * limit)
        points, labels = points[best], labels[best]
    boxes = boxes[points]
    kept = batched_nms(boxes, scores, labels, iou)[:limit]
    return boxes[kept], scores[kept], labels[kept]


def batched(items: Iterable, size: int) -> Iterator[list]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def ahead(function: Callable, items: Iterable, depth: int) -> Iterator:
    """``map``, with threads working up to ``depth`` items ahead."""
    with ThreadPoolExecutor(max(min(cores(), depth, 16), 1)) as pool:
        pending: deque[Future] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Predictor(Generic[Result]):
    """What ``Detector`` and ``Classifier`` share.

    Args:
        model: A checkpoint, an ONNX export, a URL, or the name of shipped weights.
        device: By default a CUDA GPU, where there is one.
        runtime: For ONNX, ``'openvino'`` (the default with AVX-512) or ``'onnxruntime'``.
        half: Use 16-bit numbers. By default only on a GPU, and never for an exact model.
    """

    TASK: ClassVar[str]

    def __init__(
        self,
        model: str | Path | tuple[ModelCard, Runtime],
        device: str | None = None,
        runtime: str | None = None,
        half: bool | None = None,
    ) -> None:
        self.card, self.run = model if isinstance(model, tuple) else open_model(model, device, runtime, half)
        if self.card.task != self.TASK:
            other = "Classifier" if self.TASK == "detect" else "Detector"
            raise UserError(f"{model} is not for a {type(self).__name__}: open it with r2mm.{other}")
        self.classes = tuple(self.card.classes)
        pixels = PIXELS_PER_BATCH["cuda" if str(getattr(self.run, "device", "")).startswith("cuda") else "cpu"]
        self.batch_size = min(max(pixels // self.card.input_size**2, 1), 256)

    def __call__(self, images: Source | Iterable[Source]) -> list[Result]:
        """One result per image, for an image, a folder or several images."""
        if isinstance(images, str | Path) and Path(images).is_dir():
            images = list_images(images)
        single = isinstance(images, str | Path | Image) or getattr(images, "ndim", 4) < 4
        results = []
        for result in self.stream([images] if single else images):  # type: ignore[arg-type, list-item]
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results

    def read(self, source: Source) -> np.ndarray:
        """An image as the network's 8-bit RGB."""
        image = source() if callable(source) else source
        if isinstance(image, str | Path):
            return read_image(image, self.card.intensity)
        return as_rgb(image, self.card.intensity)

    def stream(self, sources: Iterable[Source]) -> Iterator[Result | UserError]:
        """Results in order, as they come. An unreadable image gives its error in place of a result."""

        def prepared(source: Source) -> Any:
            try:
                return self._prepare(self.read(source))
            except UserError as error:
                return error

        # Images that need tiles are too large to hold several of.
        size, depth = (1, 0) if self.card.tile_scale else (self.batch_size, 2 * self.batch_size)
        for batch in batched(ahead(prepared, sources, depth), size):
            results = iter(self._predict([item for item in batch if not isinstance(item, UserError)]))
            finished = [item if isinstance(item, UserError) else next(results) for item in batch]
            batch.clear()
            yield from finished

    def _prepare(self, image: np.ndarray) -> Any:
        raise NotImplementedError

    def _predict(self, prepared: list) -> list[Result]:
        raise NotImplementedError


class Detector(Predictor[Detections]):
    """Finds all objects that score over ``min_score``, however many there are. See ``Predictor`` for the rest."""

    TASK = "detect"

    def __init__(self, model: Any, *args: Any, min_score: float = 0.25, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self.min_score = min_score
        self.limit: int | None = None  # per pass through the network; evaluation sets it
        self.iou = nms_settings(self.card.model.get("test_cfg"), refuse=False)[1]

    def _prepare(self, image: np.ndarray) -> Any:
        card = self.card
        if card.tile_scale:
            return image
        scale = min(card.input_size / max(image.shape[:2]), (card.short_side or np.inf) / min(image.shape[:2]))
        return letterbox(image, scale, card.exact)

    def _predict(self, prepared: list) -> list[Detections]:
        return [self._in_tiles(image) for image in prepared] if self.card.tile_scale else self._detect(prepared)

    def _in_tiles(self, image: np.ndarray) -> Detections:
        card, scale = self.card, self.card.tile_scale or 1
        grid = windows(image.shape[1], image.shape[0], card.input_size, scale, card.tile_overlap)
        tiles = (letterbox(image[top:bottom, left:right], scale, card.exact) for left, top, right, bottom in grid)
        found = [one for batch in batched(tiles, self.batch_size) for one in self._detect(batch)]
        for one, window in zip(found, grid, strict=True):
            one.boxes[:] += np.tile(window[:2], 2)
        return merge_tiles(found, grid, card.tile_overlap / scale, scale) if len(grid) > 1 else found[0]

    def _detect(self, canvases: list[tuple[np.ndarray, Placement]]) -> list[Detections]:
        # Only equal shapes share a batch: further padding would make a result depend on its neighbours.
        by_shape, results = defaultdict(list), {}
        for index, (canvas, _) in enumerate(canvases):
            by_shape[canvas.shape].append(index)
        for indices in by_shape.values():
            outputs = self._suppressed(np.stack([canvases[index][0] for index in indices]))
            for index, tensors in zip(indices, outputs, strict=True):
                boxes, scores, labels = (tensor.cpu().numpy() for tensor in tensors)
                boxes = canvases[index][1].restore(boxes)
                inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
                results[index] = Detections(UprightBoxes(boxes), labels, scores, self.classes)[
                    inside & (scores > self.min_score)
                ]
        return [results[index] for index in range(len(canvases))]

    def _suppressed(self, pixels: np.ndarray) -> list[tuple[Tensor, Tensor, Tensor]]:
        if not isinstance(self.run, MMDetRuntime):
            images = zip(*self.run(pixels), strict=True)
            return [suppress(boxes, scores, self.min_score, self.iou, self.limit) for boxes, scores in images]
        self.run.set_limits(self.min_score, self.limit or 100_000)
        outputs, settings = self.run(pixels), self.card.model.get("test_cfg") or {}
        proposals = settings.get("rpn", {}).get("max_per_img", np.inf)
        if any((scores > 0.25).sum() > proposals / 2 for _, scores, _ in outputs):
            warnings.warn(f"an image may have more objects than this model's {proposals} proposals find", stacklevel=2)
        return outputs


@dataclass(frozen=True)
class Classification:
    """All classes, best first. ``labels`` index the model's ``classes``."""

    labels: np.ndarray
    scores: np.ndarray


class Classifier(Predictor[Classification]):
    """Gives each image's class probabilities. See ``Predictor`` for the arguments."""

    TASK = "classify"

    def _prepare(self, image: np.ndarray) -> np.ndarray:
        return center_crop(
            with_channels(image, self.card.channels), self.card.input_size, self.card.crop, self.card.exact
        )

    def _predict(self, prepared: list) -> list[Classification]:
        if not prepared:
            return []
        scores, labels = self.run(np.stack(prepared)).float().softmax(1).cpu().sort(1, descending=True)
        return [Classification(*one) for one in zip(labels.numpy(), scores.numpy(), strict=True)]


def open_predictor(
    model: str | Path,
    device: str | None = None,
    runtime: str | None = None,
    half: bool | None = None,
    card: ModelCard | None = None,
) -> Detector | Classifier:
    opened = open_model(model, device, runtime, half, card)
    return Detector(opened) if opened[0].task == "detect" else Classifier(opened)
