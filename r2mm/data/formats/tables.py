"""CSV with a row for each box, in the columns of TensorFlow's object detection or of DeepForest."""

import csv
import io
import re
from collections import defaultdict

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import UNNAMED, Annotation, Box, Contents
from r2mm.data.formats.files import MAX_JSON_BYTES, read_start, read_text
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import place_named
from r2mm.data.splits import split_named
from r2mm.errors import UserError

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {  # the headings that each may have, without case, spaces and underscores
    "image": ("filename", "imagepath", "image", "imagename", "filepath", "file", "path"),
    "class": ("class", "label", "classname", "category"),
    "split": ("split", "subset", "set"),
    **{name: (name,) for name in (*_SIDES, "width", "height")},
}


def read_tables(folder: Folder) -> Contents | None:
    contents = Contents([], {})
    for path in folder.ending_in(".csv", ".tsv"):
        if header := _find_header(path):
            splits: dict[str | None, dict[str, Annotation]] = defaultdict(dict)
            _read_rows(folder, path, *header, splits)
            for split, annotations in splits.items():
                place_named(folder, path, list(annotations.values()), contents.splits, split)
    return contents if contents.splits else None


def _find_header(path: str) -> tuple[int, str, dict[str, int]] | None:
    """The number of the header's line, its delimiter, and the columns. A spreadsheet may put a title above it."""
    for number, line in enumerate(re.split("\r\n|\r|\n", read_start(path))[:20], 1):
        delimiter = max(",;\t|", key=line.count)
        cells = [re.sub(r"[\W_]", "", cell).lower() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        found = {key: [name for name in names if name in cells] for key, names in _COLUMNS.items()}
        if all(found[key] for key in ("image", *_SIDES)):
            if twice := [names[0] for names in found.values() if names and cells.count(names[0]) > 1]:
                raise UserError(f"{path}: two columns are called {twice[0]}")
            return number, delimiter, {key: cells.index(names[0]) for key, names in found.items() if names}
    return None


def _read_rows(
    folder: Folder, path: str, header: int, delimiter: str, columns: dict[str, int], splits: dict[str | None, dict]
) -> None:
    if "class" not in columns:
        folder.note(f"tables with no `class` or `label` column, whose boxes are each an {UNNAMED!r}", path)
    text = io.StringIO(read_text(path, MAX_JSON_BYTES), newline="")
    rows = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    heading: list[str] = []
    try:
        for cells in rows:
            if rows.line_num <= header:
                heading = cells
            elif cells != heading and any(map(str.strip, cells)):
                if any(map(str.strip, cells[len(heading) :])):
                    raise ValueError(f"{len(cells)} cells, but the header has {len(heading)}")
                row = {key: cells[index].strip() if index < len(cells) else "" for key, index in columns.items()}
                _add_row(row, path, delimiter, splits)
    except UserError:
        raise
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}") from None


def _add_row(row: dict[str, str], path: str, delimiter: str, splits: dict[str | None, dict[str, Annotation]]) -> None:
    if not (image := row["image"]):
        raise ValueError("the image's name is missing")
    split = split_named(row.get("split", ""), strict=False)
    annotation = splits[split].get(image) or splits[split].setdefault(image, Annotation(image, path))
    if not any(row[side] for side in _SIDES):
        return
    corners = tuple(_number(row, side, delimiter) for side in _SIDES)
    if not any(corners):  # DeepForest's row for an image with no object
        return
    if not (name := class_name(row.get("class", UNNAMED))):
        raise ValueError("the class is missing")
    annotation.boxes.append(Box(name, corners))
    if row.get("width") and row.get("height") and not all(annotation.size):
        size = _number(row, "width", delimiter), _number(row, "height", delimiter)
        if abs(corners[2] - corners[0] - size[0]) + abs(corners[3] - corners[1] - size[1]) > 2:  # or they are the box's
            annotation.size = size


def _number(row: dict[str, str], key: str, delimiter: str) -> float:
    """Spreadsheets that write a decimal comma part their cells by semicolons."""
    text = row[key]
    if ("." if delimiter == ";" else ",") in text and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"{key} is {text}, which may or may not be thousands; save numbers without grouping, by commas"
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{key} is {repr(text) if text else 'missing'}, not a number") from None
