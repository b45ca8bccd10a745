"""Pictures of objects on images."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from r2mm.data.samples import Sample
from r2mm.structures.affine import scaling
from r2mm.structures.boxes import Boxes, UprightBoxes
from r2mm.structures.instances import Instances

Colour = tuple[int, ...]

_SHEET_GREY = 32
_SHEET_GAP = 4
_LABEL_COLOUR, _PLAIN_COLOUR = (255, 255, 255), (64, 64, 64)
_MOST_CAPTIONS = 30  # an image with more objects gets only a legend
_ROOM_PER_CAPTION = 7  # as does one with less than a square of this many text heights for each
_MOST_HIDDEN = 0.15  # of any box, by one caption
_FRACTION_BITS = 3


def class_colour(label: int) -> Colour:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    hue, saturation = (0.33 + label * 0.618034) % 1, (0.85, 0.6)[label // 5 % 2]
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, saturation, 1))


def draw_objects(
    image_rgb: np.ndarray, objects: Instances, classes: Sequence[str], scores: ArrayLike | None = None
) -> np.ndarray:
    """A copy of the image with boxes. Each has a caption where that hides nothing; else a legend gives the counts."""
    canvas = np.array(image_rgb, order="C")
    if not len(objects):
        return canvas
    size = _text_size(canvas, objects.shapes)
    _outline_classes(canvas, objects, max(size // 6, 1))
    is_dense = len(objects) > min(_MOST_CAPTIONS, canvas.shape[0] * canvas.shape[1] / (_ROOM_PER_CAPTION * size) ** 2)
    if is_dense or not _add_captions(canvas, objects, classes, scores, size):
        counts = np.bincount(objects.labels)
        entries = [(f"{_name(classes[i])}: {counts[i]}", class_colour(i)) for i in _most_first(counts)]
        _add_legend(canvas, entries, objects.shapes)
    return canvas


def draw_comparison(image_rgb: np.ndarray, truth: Sample, found: Instances, classes: Sequence[str]) -> np.ndarray:
    """Labels in white, and detections in colour. Both are in the sample's pixels, and the image may be resized."""
    canvas = np.array(image_rgb, order="C")
    matrix = scaling((canvas.shape[1] / truth.width, canvas.shape[0] / truth.height))
    truth, found = truth.moved(matrix), found.moved(matrix)
    thickness = max(_text_size(canvas, truth.shapes) // 6, 1)
    _outline(canvas, truth.shapes, _PLAIN_COLOUR, thickness + 1)  # white alone would be lost on a bright image
    _outline(canvas, truth.shapes, _LABEL_COLOUR, thickness)
    _outline_classes(canvas, found, thickness + 1)
    true, predicted = (np.bincount(one.labels, minlength=len(classes)) for one in (truth.counted, found))
    order = _most_first(true + predicted)
    entries = [(f"{_name(classes[i])}: {predicted[i]} for {true[i]}", class_colour(i)) for i in order]
    _add_legend(canvas, [("labels", _LABEL_COLOUR), *entries], truth.shapes)
    return canvas


def draw_caption(image_rgb: np.ndarray, text: str, label: int) -> np.ndarray:
    """A copy of the image with the text in a corner, in the colour of the class."""
    canvas = np.array(image_rgb, order="C")
    _paste(canvas, _caption(_name(text), max(canvas.shape[1] // 20, 11), class_colour(label)), 0, 0)
    return canvas


def _name(text: str) -> str:
    return " ".join(text.split())


def _most_first(counts: np.ndarray) -> list[int]:
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()


def _text_size(canvas: np.ndarray, shapes: Boxes | None = None) -> int:
    """Lines and text grow with the image, but not beyond what its typical box can carry."""
    typical_side = np.median(shapes.sides.max(1)) if shapes else np.inf
    return int(max(min((canvas.shape[0] * canvas.shape[1]) ** 0.5 / 40, typical_side / 3), 11))


def _outline(canvas: np.ndarray, shapes: Boxes, colour: Colour, thickness: int) -> None:
    corners = shapes.corners
    if not shapes.TURNS_FREELY:  # an upright side stays in sight at the edge, and sharp
        corners = corners.clip(0, np.array(canvas.shape[1::-1]) - 1).round()
    points = list((corners * 2**_FRACTION_BITS).round().astype(np.int32))
    style = cv2.LINE_AA if shapes.TURNS_FREELY else cv2.LINE_8
    cv2.polylines(canvas, points, True, colour, thickness, style, _FRACTION_BITS)


def _outline_classes(canvas: np.ndarray, objects: Instances, thickness: int) -> None:
    for label in _most_first(np.bincount(objects.labels)):
        _outline(canvas, objects.shapes[objects.labels == label], class_colour(label), thickness)


def _paste(canvas: np.ndarray, patch: np.ndarray, left: int, top: int) -> None:
    place = canvas[top : top + patch.shape[0], left : left + patch.shape[1]]
    place[:] = patch[: place.shape[0], : place.shape[1]]


def _add_captions(
    canvas: np.ndarray, objects: Instances, classes: Sequence[str], scores: ArrayLike | None, size: int
) -> bool:
    """Above or below each box, the best first. Whether all found room."""
    values = None if scores is None else np.asarray(scores, float)
    height, width = canvas.shape[:2]
    corners, placed = objects.corners, list[tuple[int, ...]]()
    for index in range(len(objects)) if values is None else np.argsort(-values, kind="stable").tolist():
        label = int(objects.labels[index])
        text = _name(classes[label]) + ("" if values is None else f" {values[index]:.2f}")
        caption = _caption(text, size, class_colour(label))
        rows, columns = caption.shape[:2]
        by_height = corners[index][np.lexsort(corners[index].T)]
        for x, y in (by_height[0] - (0, rows), by_height[-1] - (columns, 0)):
            left, top = max(min(round(x), width - columns), 0), max(min(round(y), height - rows), 0)
            window = (left, top, left + columns, top + rows)
            is_free = not UprightBoxes(placed).share_inside(window).any()
            if is_free and objects.shapes.share_inside(window).max() <= _MOST_HIDDEN:
                placed.append(window)
                _paste(canvas, caption, left, top)
                break
    return len(placed) == len(objects)


def _add_legend(canvas: np.ndarray, entries: Sequence[tuple[str, Colour]], shapes: Boxes) -> None:
    """As many entries as fit in a fifth of the height, in the corner where they hide the least."""
    (height, width), size = canvas.shape[:2], _text_size(canvas)
    room = max(height // (6 * size), 2)
    if len(entries) > room:
        entries = [*entries[: room - 1], (f"{len(entries) - room + 1} more", _PLAIN_COLOUR)]
    lines = [_caption(text, size, colour) for text, colour in entries]
    columns = max(line.shape[1] for line in lines)
    legend = np.vstack([np.pad(line, ((0, 0), (0, columns - line.shape[1]), (0, 0)), "edge") for line in lines])
    places = [(x, y) for y in (0, max(height - len(legend), 0)) for x in (0, max(width - columns, 0))]
    hidden = [shapes.share_inside((x, y, x + columns, y + len(legend))).sum() for x, y in places]
    _paste(canvas, legend, *places[int(np.argmin(hidden))])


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
def _caption(text: str, size: int, colour: Colour) -> np.ndarray:
    font_file = _font_file("".join(letter for letter in text if not letter.isascii()))
    font = ImageFont.truetype(font_file, size) if font_file else ImageFont.load_default(size)
    margin = size // 5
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
