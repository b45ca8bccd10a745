"""DOTA: a label file for each image, and the evaluation server's Task1 file for each class."""

import re
from collections.abc import Sequence

import numpy as np

from r2mm.inference.detections import Detections
from r2mm.inference.sources import Item
from r2mm.inference.writers.base import LabelWriter, lines, rounded
from r2mm.inference.writers.files import GrowingFile, write_text


def _words(classes: Sequence[str]) -> list[str]:
    """Each class as one word that can be part of a file's name, on any system."""
    words: dict[str, str] = {}
    for name in classes:
        word = re.sub(r'[\s\x00-\x1f/\\:*?"<>|]+', "-", name)[:60]
        while not word or word.casefold() in words:
            word += "_"
        words[word.casefold()] = word
    return list(words.values())


class DotaWriter(LabelWriter):
    LABELS = "labelTxt/{}.txt"

    def start(self) -> None:
        self.words = _words(self.classes)
        self.submissions = [GrowingFile(self.folder / "Task1" / f"Task1_{word}.txt") for word in self.words]

    def add(self, item: Item, found: Detections) -> None:
        name = self.free_name(re.sub(r"\s", "_", item.file_name))  # it is one word of a submission's line
        rows = zip(rounded(found.corners.reshape(-1, 8)), found.labels, strict=True)
        write_text(self.label_file(name), lines((*corners, self.words[label], 0) for corners, label in rows))
        self.add_image(item, name)
        for label in np.unique(found.labels):
            own = found[found.labels == label]
            rows = zip(rounded(own.scores, 5), rounded(own.corners.reshape(-1, 8)), strict=True)
            self.submissions[label].add(lines((name.with_suffix(""), score, *corners) for score, corners in rows))
