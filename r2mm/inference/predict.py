"""Predict on a file, a folder or a video, and write JSON, counts and pictures as the results come."""

import csv
import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rich.console import Console
from rich.progress import track

from r2mm.data.drawing import draw_caption, draw_objects
from r2mm.data.images import list_images, write_image
from r2mm.errors import UserError
from r2mm.inference.detections import Detections
from r2mm.inference.predictors import Classification, Predictor, ahead
from r2mm.text import printable, spreadsheet_text

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v")
PICTURES = "drawn"
Result = Detections | Classification


class Stills:
    """An image or a folder of images, and where their pictures go."""

    def __init__(self, source: Path, pictures: Path) -> None:
        self.root, self.pictures = source if source.is_dir() else source.parent, pictures
        found = list_images(source) if source.is_dir() else [source]
        # The pictures of this prediction, or of an earlier one, are no inputs.
        drawn = [pictures, *(report.parent / PICTURES for report in source.rglob("predictions.json"))]
        drawn = [folder.resolve() for folder in drawn]
        self.paths = [path for path in found if not any(map(path.resolve().is_relative_to, drawn))]
        if not self.paths:
            raise UserError(f"{source} holds no images" + (f" outside {pictures}" if found else ""))
        self.length = len(self.paths)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((path.relative_to(self.root).as_posix(), path) for path in self.paths)

    def save(self, name: str, picture: np.ndarray) -> None:
        suffix = ".png" if max(picture.shape) > 65_000 else ".jpg"  # JPEG's limit
        # Another suffix stays in the name, so that a.png and a.jpg don't collide.
        write_image(self.pictures / f"{name.removesuffix(suffix)}{suffix}", picture)

    def close(self) -> None: ...


class Video:
    """A video's frames, and the video that their pictures make."""

    def __init__(self, source: Path, pictures: Path) -> None:
        self.reader, self.writer = cv2.VideoCapture(str(source)), cv2.VideoWriter()
        if not self.reader.isOpened():
            raise UserError(f"{source}: not a readable video")
        self.target = pictures / f"{source.stem}.drawn.mp4"
        self.length = int(self.reader.get(cv2.CAP_PROP_FRAME_COUNT))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        while (frame := self.reader.read()[1]) is not None:
            yield f"frame {self.reader.get(cv2.CAP_PROP_POS_FRAMES) - 1:.0f}", cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)

    def save(self, name: str, picture: np.ndarray) -> None:
        if not self.writer.isOpened():
            self.target.parent.mkdir(exist_ok=True)
            rate = self.reader.get(cv2.CAP_PROP_FPS) or 25
            self.writer.open(str(self.target), cv2.VideoWriter.fourcc(*"mp4v"), rate, picture.shape[1::-1])
        self.writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self.reader.release()
        self.writer.release()


def draw(image: np.ndarray, result: Result, classes: tuple[str, ...]) -> np.ndarray:
    if isinstance(result, Detections):
        return draw_objects(image, result, classes, result.scores)
    zoom = -(-224 // min(image.shape[:2]))  # room for the caption
    image = image.repeat(zoom, 0).repeat(zoom, 1)
    return draw_caption(image, f"{classes[result.labels[0]]} {result.scores[0]:.2f}", int(result.labels[0]))


def _record(result: Result, classes: tuple[str, ...]) -> dict[str, Any]:
    scores = result.scores.astype(float).round(5).tolist()
    entries = [
        {"class": classes[i], "label": i, "score": s} for i, s in zip(result.labels.tolist(), scores, strict=True)
    ]
    if isinstance(result, Classification):
        return {"top5": entries[:5]}
    boxes = result.boxes.astype(float).round(2).tolist()
    return {"detections": [{**entry, "box": box} for entry, box in zip(entries, boxes, strict=True)]}


def _results(predictor: Predictor, inputs: Stills | Video, pictures: bool) -> Iterator[tuple[str, Any]]:
    waiting: deque[tuple[str, Any]] = deque()

    def sources() -> Iterator[Any]:
        for name, image in inputs:
            waiting.append((name, image))
            yield image

    def saved(item: tuple[str, Any, Any]) -> tuple[str, Any]:
        name, image, result = item
        if pictures and not isinstance(result, UserError):
            inputs.save(name, draw(predictor.read(image), result, predictor.classes))
        return name, result

    one_at_a_time = isinstance(inputs, Video) or predictor.card.tile_scale
    items = ((*waiting.popleft(), result) for result in predictor.stream(sources()))
    return ahead(saved, items, 0 if one_at_a_time else predictor.batch_size)


def predict_to_folder(predictor: Predictor, source: Path, out: Path, pictures: bool = True) -> tuple[int, int]:
    """Write ``predictions.json``, ``counts.csv`` and ``drawn/``. Gives the numbers done and unreadable."""
    inputs = (Video if source.suffix.lower() in VIDEO_SUFFIXES else Stills)(source, out / PICTURES)
    classes, done, failed = predictor.classes, 0, 0
    out.mkdir(parents=True, exist_ok=True)
    with closing(inputs), ExitStack() as files:
        report = files.enter_context((out / "predictions.json").open("w", encoding="utf-8", errors="replace"))
        report.write("[")
        files.callback(report.write, "\n]\n")  # valid JSON, even after Ctrl-C
        sheet = (out / "counts.csv").open("w", encoding="utf-8", errors="replace", newline="")
        counts = csv.writer(files.enter_context(sheet))
        counts.writerow(["image", *map(spreadsheet_text, classes)])
        console, results = Console(stderr=True), _results(predictor, inputs, pictures)
        for name, result in track(
            results, "Predicting", inputs.length, console=console, disable=not console.is_terminal
        ):
            report.write(",\n" if done + failed else "\n")
            if isinstance(result, UserError):
                print(f"skipped {printable(result)}", file=sys.stderr)
                record, failed = {"error": str(result)}, failed + 1
            else:
                counted = result.labels if isinstance(result, Detections) else result.labels[:1]
                counts.writerow([spreadsheet_text(name), *np.bincount(counted, minlength=len(classes))])
                record, done = _record(result, classes), done + 1
            report.write(json.dumps({"image": name, **record}, ensure_ascii=False))
    return done, failed
