"""``drawn/``: a picture of each result, or one video of them all, drawn while the model goes on."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from r2mm.data.drawing import draw_caption, draw_objects
from r2mm.data.images import View, is_image, picture
from r2mm.errors import UserError
from r2mm.inference.classifier import Classification
from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.videos import MAX_VIDEO_SIDE, VideoFile
from r2mm.inference.writers.files import write_jpeg
from r2mm.machine import cores
from r2mm.structures.affine import scaling

_MAX_SIDE = 65_000  # JPEG's
_MAX_VALUES = 150_000_000  # pixels times bands; a larger scene's picture has the side below
_SCENE_SIDE = 4096
_SMALL_PIXELS = 10_000_000  # several such images may wait to be drawn


def picture_side(view: View) -> int:
    return _SCENE_SIDE if view.width * view.height * max(view.raster.bands, 3) > _MAX_VALUES else _MAX_SIDE


def draw(view: View, result: Detections | Classification, classes: Sequence[str], max_side: int) -> np.ndarray:
    """The result on the image as the model saw it."""
    kept = result.overview if isinstance(result, Detections) else None
    image = picture(view.overview(max_side) if kept is None else kept)
    if isinstance(result, Detections):
        shrunk = result.moved(scaling((image.shape[1] / view.width, image.shape[0] / view.height)))
        return draw_objects(image, shrunk, classes, result.scores)
    label, zoom = int(result.labels[0]), -(-224 // max(image.shape[:2]))  # room for the caption
    return draw_caption(image.repeat(zoom, 0).repeat(zoom, 1), f"{classes[label]} {result.scores[0]:.2f}", label)


def _file_name(item: Item) -> str:
    """Another suffix stays in the name, so that a.png, a.jpg and a.png.jpg don't collide."""
    if item.part:
        return f"{item.name}/{item.part}.jpg"
    return item.name if item.name.endswith(".jpg") and not is_image(item.name[:-4]) else f"{item.name}.jpg"


class Pictures:
    """``fail`` is told of each image that cannot be read a second time."""

    def __init__(
        self, folder: Path, classes: Sequence[str], video: VideoFile | None, fail: Callable[[str], None]
    ) -> None:
        self.folder, self.classes, self.video, self.fail = folder, classes, video, fail
        self.threads = 1 if video else min(cores(), 8)  # one thread keeps frames in order
        self.pool = ThreadPoolExecutor(self.threads)
        self.pending: deque[Future] = deque()

    def add(self, item: Item, view: View, result: Detections | Classification) -> None:
        self.pending.append(self.pool.submit(self._save, item, view, result))
        self._wait(self.threads if view.width * view.height < _SMALL_PIXELS else 0)

    def _wait(self, leaving: int) -> None:
        while len(self.pending) > leaving:
            try:
                self.pending.popleft().result()
            except UserError as error:
                self.fail(f"left out of {self.folder}: {error}")

    def _save(self, item: Item, view: View, result: Detections | Classification) -> None:
        if self.video:
            self.video.add(draw(view, result, self.classes, MAX_VIDEO_SIDE))
        else:
            write_jpeg(self.folder / _file_name(item), draw(view, result, self.classes, picture_side(view)))

    def close(self) -> None:
        self.pool.shutdown()
        if self.video:
            self.video.close()
        self._wait(0)
