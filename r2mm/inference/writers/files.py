"""Files that replace nothing, and that a full disk leaves whole or absent."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path

import cv2
import numpy as np


def encoded(text: str) -> bytes:
    """UTF-8. The stray bytes of a file's name become escapes, which JSON reads back."""
    return text.encode(errors="backslashreplace")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@contextmanager
def new_file(path: Path) -> Iterator[BufferedWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            yield file
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            error.filename = error.filename or str(path)
        raise


def write_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(encoded(text))


def write_jpeg(path: Path, rgb: np.ndarray) -> None:
    with new_file(path) as file:
        file.write(cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].data)


class GrowingFile:
    """Text between a head and a tail. The file is complete after each addition, even after one that fails."""

    def __init__(self, path: Path, head: str = "", tail: str = "") -> None:
        write_text(path, head + tail)
        self.path, self.tail, self.end = path, encoded(tail), len(encoded(head))

    def add(self, text: str) -> None:
        data = encoded(text)
        try:
            self._end_with(data + self.tail)
        except OSError as error:
            self._end_with(self.tail)  # in room that the file already has
            error.filename = str(self.path)
            raise
        self.end += len(data)

    def _end_with(self, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.end)
            file.write(data)
            file.truncate()


class JsonList(GrowingFile):
    """A list with an entry on each line, and the JSON ``before`` and ``after`` it."""

    def __init__(self, path: Path, before: str = "", after: str = "") -> None:
        super().__init__(path, f"{before}[", f"\n]{after}\n")
        self.length = 0

    def extend(self, entries: Iterable[object]) -> None:
        if lines := list(map(as_json, entries)):
            self.add((",\n" if self.length else "\n") + ",\n".join(lines))
            self.length += len(lines)
