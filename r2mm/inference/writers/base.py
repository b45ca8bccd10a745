"""What the label formats share: each is a data set of its own, with the results as its labels."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np

from r2mm.data.images import Raster
from r2mm.data.images.georeference import sidecars
from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.writers.files import new_file, write_jpeg


def rounded(values: np.ndarray, digits: int = 2) -> Any:
    """As lists of numbers that print short, which float32's do not."""
    return values.astype(float).round(digits).tolist()


def lines(rows: Iterable[Iterable[object]]) -> str:
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


class LabelWriter(ABC):
    """Fills a new folder, image by image."""

    IMAGES: ClassVar[str] = "images"
    LABELS: ClassVar[str | None] = None  # where an image has a file of its own, which goes by its stem

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        folder.mkdir()
        self.folder, self.classes = folder, classes
        self.start()

    def start(self) -> None:  # noqa: B027
        """Write what does not depend on the images."""

    @abstractmethod
    def add(self, item: Item, found: Detections) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Write what had to wait for the last image."""

    def label_file(self, name: PurePosixPath) -> Path:
        return self.folder / (self.LABELS or "").format(name.with_suffix(""))

    def free_name(self, name: str) -> PurePosixPath:
        """A name that no earlier image has taken: after a.jpg, whose labels are a.txt, a.png becomes a_png.png."""

        def is_free(name: PurePosixPath) -> bool:
            is_labelled = self.LABELS and self.label_file(name).exists()
            return not (is_labelled or os.path.lexists(self.folder / self.IMAGES / name))

        return next(filter(is_free, _spellings(PurePosixPath(name))))

    def add_image(self, item: Item, name: PurePosixPath) -> None:
        """Link to an image's file, and to those that place it on a map. A frame or a plane has none, so it is saved."""
        target = self.folder / self.IMAGES / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if item.is_whole_file:
            link(item.path, target)
            for beside, beside_link in zip(sidecars(item.path), sidecars(target), strict=True):
                if beside.exists() and not beside_link.exists():
                    link(beside, beside_link)
        elif item.frame is not None:
            write_jpeg(target, item.raster.read())
        else:
            _write_tiff(target, item.raster)


def _write_tiff(path: Path, raster: Raster) -> None:
    import tifffile

    pixels, photometric = np.asarray(raster.read()), "rgb" if raster.is_colour else "minisblack"
    with new_file(path) as file:
        if raster.bands == 1:
            tifffile.imwrite(file, pixels[..., 0], photometric=photometric)
        else:
            tifffile.imwrite(file, pixels, photometric=photometric, planarconfig="contig")


def link(source: Path, target: Path) -> None:
    """Windows lets few users make symbolic links, and a memory card holds no links at all."""
    for make in (os.symlink, os.link):
        with suppress(OSError):
            return make(source.resolve(), target)
    with source.open("rb") as original, new_file(target) as copy:
        shutil.copyfileobj(original, copy)


def _spellings(name: PurePosixPath) -> Iterator[PurePosixPath]:
    longer = f"{name.stem}_{name.suffix[1:]}"
    return map(name.with_stem, chain([name.stem, longer], (f"{longer}_{number}" for number in count(2))))
