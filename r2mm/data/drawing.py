"""Pictures of boxes on images."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

_SHEET_GREY = 32
_SHEET_GAP = 4


def class_colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    hue, saturation = (0.33 + label * 0.618034) % 1, (0.85, 0.6)[label // 5 % 2]
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, saturation, 1))


def draw_boxes(
    image_rgb: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
) -> np.ndarray:
    """A copy of the image with (n, 4) xyxy boxes. A caption that would hide another is not drawn."""
    canvas = np.array(image_rgb, order="C")
    height, width = canvas.shape[:2]
    corners = np.asarray(boxes, float).reshape(-1, 4).clip(0, [width - 1, height - 1] * 2).round().astype(int)
    if not len(corners):
        return canvas
    # Lines and text grow with the image, but not beyond what its typical box can carry.
    typical_side = np.median((corners[:, 2:] - corners[:, :2]).max(axis=1))
    text_size = int(max(min((width * height) ** 0.5 / 40, typical_side / 3), 11))
    numbers = np.asarray(labels, int).tolist()
    for (left, top, right, bottom), label in zip(corners.tolist(), numbers, strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), class_colour(label), max(text_size // 6, 1))
    confidences = None if scores is None else np.asarray(scores, float)
    cell = text_size // 3
    covered = np.zeros((height // cell + 1, width // cell + 1), bool)
    captioned, covered_cells = set(), 0
    order = range(len(corners)) if confidences is None else np.argsort(-confidences, kind="stable").tolist()
    for index in order:
        label = numbers[index]
        text = " ".join(classes[label].split()) + ("" if confidences is None else f" {confidences[index]:.2f}")
        caption = _caption(text, _font_file(classes[label]), text_size, label)[:height, :width]
        rows, columns = caption.shape[:2]
        left, top = min(corners[index, 0], width - columns), max(corners[index, 1] - rows, 0)
        place = covered[top // cell : (top + rows) // cell + 1, left // cell : (left + columns) // cell + 1]
        # In a dense image, captions would bury the objects; one for each class still explains the colours.
        if place.any() or (label in captioned and covered_cells > covered.size / 8):
            continue
        place[:] = True
        captioned.add(label)
        covered_cells += place.size
        canvas[top : top + rows, left : left + columns] = caption
    return canvas


@lru_cache(maxsize=256)
def _font_file(name: str) -> str | None:
    """The installed font that lacks the fewest of a name's letters. None is Pillow's own, for ASCII."""
    if name.isascii():
        return None
    from matplotlib import font_manager

    best, fewest = str(font_manager.findfont("DejaVu Sans")), len(name) + 1
    for path in [best, *sorted(font_manager.findSystemFonts())]:
        with suppress(OSError, RuntimeError):  # not every font file can be opened, or scaled
            ImageFont.truetype(path, 12)
            font = font_manager.get_font(path)
            if (missing := sum(not font.get_char_index(ord(letter)) for letter in name)) < fewest:
                best, fewest = path, missing
        if not fewest:
            break
    return best


@lru_cache(maxsize=32)
def _caption(text: str, font_file: str | None, size: int, label: int) -> np.ndarray:
    font = ImageFont.truetype(font_file, size) if font_file else ImageFont.load_default(size)
    colour, margin = class_colour(label), size // 5
    caption = Image.new("RGB", (int(font.getlength(text)) + 2 * margin, size + margin + 1), colour)
    is_light = np.dot(colour, (0.3, 0.59, 0.11)) > 120
    ImageDraw.Draw(caption).text((margin, size - margin // 2), text, "black" if is_light else "white", font, "ls")
    return np.asarray(caption)


def contact_sheet(images: Sequence[np.ndarray], columns: int = 4, cell: int = 480) -> np.ndarray:
    """A grid of RGB images, each fitted into a square of `cell` pixels."""
    columns = max(min(columns, len(images)), 1)
    rows = max(-(-len(images) // columns), 1)
    sheet = np.full((rows * cell, columns * cell, 3), _SHEET_GREY, np.uint8)
    for index, image in enumerate(images):
        scale = (cell - _SHEET_GAP) / max(image.shape[:2])
        height, width = (max(round(side * scale), 1) for side in image.shape[:2])
        top, left = (
            index // columns * cell + (cell - height) // 2,
            index % columns * cell + (cell - width) // 2,
        )
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST
        sheet[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=method)
    return sheet
