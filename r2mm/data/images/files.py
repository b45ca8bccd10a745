"""Finding image files, and saving pictures."""

import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from r2mm.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".btf", ".svs", ".bmp", ".webp")
_WRITTEN_AS = {".jfif": ".jpg", ".btf": ".tif", ".svs": ".tif"}


def list_files(folder: str | Path) -> Iterator[str]:
    """Every visible file under a folder. Links are followed, except those that lead in a circle."""

    def walk(directory: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(directory)) in above:
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{directory}: {error.strerror}") from None
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found"):
                yield from walk(entry.path, above | {real}) if entry.is_dir() else [entry.path]

    return walk(str(folder), frozenset())


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_images(folder: str | Path) -> list[Path]:
    """The images under a folder, at any depth, sorted."""
    return [Path(path) for path in list_files(folder) if is_image(path)]


def write_image(path: str | Path, rgb: np.ndarray) -> None:
    """Save uint8 RGB in the format that the suffix names."""
    path = Path(path)
    if not is_image(path.name):
        raise UserError(f"{path}: an image's name must end in one of {', '.join(IMAGE_SUFFIXES)}")
    suffix = _WRITTEN_AS.get(path.suffix.lower(), path.suffix.lower())
    encoded, data = cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise UserError(f"{path}: {rgb.shape[1]} × {rgb.shape[0]} is too large for this format; use PNG")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.data)
