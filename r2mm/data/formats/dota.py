"""DOTA: one text file for each image, with four corners in pixels, a class and a difficulty on each line."""

import re

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import Annotation, Box, Contents
from r2mm.data.formats.files import name_of, read_rows
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import by_folder, divide, find_images, first_text, pair_files, read_lists

_HEADERS = ("imagesource:", "gsd:", "acquisition dates:")
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_CORNERS = re.compile(rf"((?:{_NUMBER}[ \t]+){{8}})(\S+)([ \t]+\S+)?([ \t]+\S+)?")


def looks_like_dota(directory: str, text: str) -> bool:
    """By a file's start. A class that is a number is told from YOLO's rows by the folder's name or the difficulty."""
    is_named = name_of(directory).lower().startswith("labeltxt")
    if not (row := _CORNERS.match(text)):
        return text.startswith(_HEADERS) or (is_named and not text)
    if not re.fullmatch(_NUMBER, row[2]):
        return row[2].lower() not in ("nan", "inf")
    in_pixels = any(re.match(r"\d\d|[3-9]", value) for value in row[1].split()[1:])
    return in_pixels and not row[4] and (is_named or bool(row[3]))


def read_dota(folder: Folder) -> Contents | None:
    texts = folder.ending_in(".txt")
    homes = by_folder(find_images(folder, texts))
    homes = {home: paths for home, paths in homes.items() if looks_like_dota(home, first_text(paths))}
    if not homes:
        return None
    listings = read_lists(folder)
    lists = {source for _, source, _ in listings}
    paths = [path for home, paths in by_folder(texts).items() if home in homes for path in paths if path not in lists]
    annotations = [
        Annotation(image, path, read_rows(path, _read_box, _HEADERS))
        for path, image in pair_files(folder, paths).items()
    ]
    return Contents([], divide(folder, annotations, listings))


def _read_box(fields: list[str]) -> Box:
    if len(fields) < 9:
        raise ValueError(f"{len(fields)} values, but a line is `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`")
    words = fields[8:]
    difficulty = words.pop() if len(words) > 1 and words[-1] in ("0", "1", "2") else "0"  # 2: cut by a tile's edge
    if len(words) > 1 and re.fullmatch(_NUMBER, words[-1]):
        raise ValueError(f"{words[-1]} after the class is no difficulty, which is 0, 1 or 2")
    corners = [*map(float, fields[:8])]
    return Box.around(class_name(" ".join(words)), corners, difficult=difficulty != "0", is_quad=True)
