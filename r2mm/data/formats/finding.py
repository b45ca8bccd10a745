"""Which image a name in a label file means: even by a stale path, but never a namesake from another folder."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from urllib.parse import unquote

from r2mm.data.formats.files import name_of, parent_of, stem_of
from r2mm.data.images import is_image
from r2mm.errors import UserError

Place = tuple[str, ...]  # a folder's path, blind to case, and without the names that part images from their labels
_PARALLEL_FOLDERS = {"images", "jpegimages", "labels", "annotations", "labeltxt", "", "."}


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _key(name: str) -> str:
    return _fold(name.rpartition(".")[0] if is_image(name) else name).removesuffix(".ome")


def _place(parts: Sequence[str]) -> Place:
    return tuple(part for part in map(_fold, parts) if part not in _PARALLEL_FOLDERS)


class ImageFinder:
    def __init__(
        self, images: Collection[str], parts: Callable[[str], list[str]], split_of: Callable[[str], str | None]
    ) -> None:
        self.images, self.split_of = images, split_of
        self.place_of: Callable[[str], Place] = cache(lambda directory: _place(parts(directory)))
        self.listed: set[str] = set()  # of a.jpg and a.png, a label file means the one that a split lists
        self._at: dict[Place, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._below: dict[Place, list[Place]] = defaultdict(list, {(): []})
        self._ends = cache(self._index_ends)
        for image in images:
            parent, _, name = image.rpartition(os.sep)
            self._at[self.place_of(parent)][_key(name)].append(image)
        for place in self._at:
            for depth in range(len(place) + 1):
                self._below[place[:depth]].append(place)

    def find_named(self, source: str, names: Sequence[str], split: str | None) -> list[str | None]:
        """The images that one file names. If it is called siteA.json, they are first sought in a folder siteA."""
        home, hint = self.place_of(parent_of(source)), _fold(stem_of(source)).removeprefix("instances_")
        above = [home[:depth] for depth in reversed(range(len(home) + 1))]
        scopes = [scope for place in above for scope in ([place] if split else [(*place, hint), place])]

        def find(name: str, scope: Place) -> str | None:
            name = name.strip().replace("\\", "/")
            literal = os.path.normpath(os.path.join(parent_of(source), name))  # noqa: PTH118
            if literal in self.images or (name.startswith("../") and os.path.isfile(literal)):  # noqa: PTH113
                return literal
            *folders, file = name.split("/")
            stated = _place([folder for folder in folders if folder != ".."])
            exact = (self._exactly((*place, *stated), file) for place in (above if stated else above[:1]))
            if hits := next(filter(None, exact), None) or self._loosely(scope, stated, file, split):
                return self._best(hits, file, source, split)
            if not name.lower().endswith((".xml", ".txt")) and os.path.isfile(literal):  # noqa: PTH113
                return literal
            return find(unquote(name), scope) if unquote(name) != name else None

        found = self._in_nearest(scopes, lambda scope: [find(name, scope) for name in names], len(names))
        # Where a.jpg is missing, a.png stands for it only if it has no entry of its own.
        taken = {image for image, name in zip(found, names, strict=True) if image and name_of(image) == name_of(name)}
        return [
            None if image in taken and is_image(name) and _fold(name[-4:]) != _fold(image[-4:]) else image
            for image, name in zip(found, names, strict=True)
        ]

    def find_beside(self, directory: str, names: Sequence[str], split: str | None) -> list[str | None]:
        """The images of the label files in one folder."""
        home = self.place_of(directory)
        scopes = [home[:depth] for depth in reversed(range(len(home) + 1)) if home[:depth] in self._below]
        stated = home[len(scopes[0]) :]

        def find(name: str, scope: Place) -> str | None:
            hits = self._exactly(home, name) or self._loosely(scope, stated, name, split)
            image = self._best(hits, name, directory, split) if hits else None
            return image if image and (split is None or self.split_of(image) in (split, None)) else None

        return self._in_nearest(scopes, lambda scope: [find(name, scope) for name in names], len(names))

    def _in_nearest(self, scopes: list[Place], find: Callable[[Place], list], count: int) -> list[str | None]:
        """Only the nearest folder with images is searched, unless what it holds is just a stray picture or two."""
        strays = 0
        for scope in scopes:
            if scope in self._below:
                found = find(scope)
                if sum(map(bool, found)) > strays:
                    return found
                if (strays := self._ends(scope, None)[1]) >= count:
                    break
        return [None] * count

    def _exactly(self, place: Place, name: str) -> list[str] | None:
        return self._at[place].get(_key(name)) if place in self._at else None

    def _loosely(self, scope: Place, stated: Place, name: str, split: str | None) -> list[str] | None:
        """By the longest end of the stated path that is a folder of images."""
        for own_split in dict.fromkeys([None, split]):
            ends, _ = self._ends(scope, own_split)
            end = next((stated[start:] for start in range(len(stated)) if stated[start:] in ends), ())
            if (end or own_split == split) and (hits := ends.get(end, {}).get(_key(name))):
                return hits
        return None

    def _index_ends(self, scope: Place, split: str | None) -> tuple[dict[Place, dict[str, list[str]]], int]:
        """The images below a folder, by each end of their path, and their number. A split's own folder bars others'."""
        images = [(place, key, x) for place in self._below[scope] for key, xs in self._at[place].items() for x in xs]
        if split and any(self.split_of(image) == split for *_, image in images):
            images = [entry for entry in images if self.split_of(entry[2]) in (split, None)]
        ends: dict[Place, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for place, key, image in images:
            for start in range(len(place) + 1):
                ends[place[start:]][key].append(image)
        return ends, len(images)

    def _best(self, hits: list[str], name: str, source: str, split: str | None) -> str:
        if len(hits) == 1:
            return hits[0]

        def fit(image: str) -> tuple[bool, bool, int, bool]:
            shared_folders = len(os.path.commonpath([image, source]))
            return self.split_of(image) == split, name_of(image) == name, shared_folders, image in self.listed

        best, second, *_ = sorted(hits, key=fit, reverse=True)
        if fit(best) == fit(second):
            raise UserError(f"{source}: {name!r} could be {best} or {second}")
        return best
