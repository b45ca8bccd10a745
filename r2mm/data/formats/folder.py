"""The files of a data folder, and which image a name in an annotation means."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from r2mm.data.images import is_image, list_files
from r2mm.data.samples import first_few, relative_path, split_named
from r2mm.errors import UserError

MAX_JSON_BYTES = 2_000_000_000
MAX_TEXT_BYTES = 100_000_000

# Without these, an image and its label file have the same path.
_PARALLEL_FOLDERS = {"images", "jpegimages", "labels", "annotations"}
_MASK_FOLDERS = ("/SegmentationClass/", "/SegmentationObject/")


def read_bytes(path: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (Path is slow)
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise UserError(f"{path}: {size:,} bytes is over the limit of {limit:,} for such a file")
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_lines(path: str) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def class_name(text: object) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", str(text)).strip()


def name_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def stem_of(path: str) -> str:
    return name_of(path).rpartition(".")[0]


def parent_of(path: str) -> str:
    return path.rpartition(os.sep)[0]


def _tails(name: str) -> list[str]:
    """Ever shorter ends of a path, blind to case and suffix. The first stands for the whole path."""
    *folders, file = unicodedata.normalize("NFC", name).casefold().split("/")
    parts = [folder for folder in folders if folder not in _PARALLEL_FOLDERS]
    parts.append(stem_of(file) if is_image(file) or file.endswith((".xml", ".txt")) else file)
    return ["/" + "/".join(parts), *("/".join(parts[start:]) for start in range(len(parts)))]


@lru_cache(maxsize=4096)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_named, folder.split("/"))), None)


class Folder:
    """One listing of a user's folder, and the notes made while it is read. All paths are absolute."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(os.path.abspath(Path(root).expanduser()))  # noqa: PTH100 (links keep their names)
        self.files: dict[str, None] = {}  # both are ordered sets
        self.images: dict[str, None] = {}
        self._images_by_tail: dict[str, list[str]] = defaultdict(list)
        self._notes: dict[str, list[str]] = defaultdict(list)
        self.add(self.root)

    def add(self, directory: Path) -> None:
        for path in list_files(directory):
            if not is_image(path):
                self.files[path] = None
            elif path not in self.images:
                name = self.relative(path)
                if not any(masks in f"/{name}" for masks in _MASK_FOLDERS):
                    self.images[path] = None
                    for tail in _tails(name):
                        self._images_by_tail[tail].append(path)

    def relative(self, path: str) -> str:
        return relative_path(path, self.root)

    def ending_in(self, *suffixes: str) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def split_of(self, path: str) -> str | None:
        """The split that a folder above this file names."""
        return _split_of_folder(self.relative(path).rpartition("/")[0])

    def note(self, problem: str, example: str, count: int = 1) -> None:
        """Record something that was repaired or left out."""
        self._notes[problem] += [example.removeprefix(f"{self.root}{os.sep}")] * count

    def problems(self) -> list[str]:
        return [
            f"{problem}: {len(examples):,} ({first_few(list(dict.fromkeys(examples)))})"
            for problem, examples in self._notes.items()
        ]

    def find_image(self, name: str, source: str, split: str | None = None) -> str | None:
        """The image that the file `source` calls `name`, even by a stale or Windows path."""
        name = name.strip().replace("\\", "/")
        literal = os.path.normpath(os.path.join(parent_of(source), name))  # noqa: PTH118
        if literal in self.images or (name.startswith("../") and Path(literal).is_file()):
            return literal
        tails = _tails(self.relative(literal))[:1] + _tails(posixpath.normpath(name))[1:]
        for tail in tails:
            if candidates := self._images_by_tail.get(tail):
                return self._closest(candidates, name, source, split or self.split_of(source))
        if not name.lower().endswith((".xml", ".txt")) and Path(literal).is_file():
            return literal
        return self.find_image(unquote(name), source, split) if unquote(name) != name else None

    def _closest(self, candidates: list[str], name: str, source: str, split: str | None) -> str:
        if len(candidates) == 1:
            return candidates[0]

        def fit(image: str) -> tuple[bool, bool, int]:
            shared_folders = len(os.path.commonpath([image, source]))
            return self.split_of(image) == split, name_of(image) == name_of(name), shared_folders

        best, second, *_ = sorted(candidates, key=fit, reverse=True)
        if fit(best) == fit(second):
            raise UserError(f"{source}: {name!r} could be {self.relative(best)} or {self.relative(second)}")
        return best
