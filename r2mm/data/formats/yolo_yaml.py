"""YOLO's data.yaml: the class names, and where the splits lie."""

import os
from bisect import bisect
from pathlib import Path
from typing import Any

import yaml

from r2mm.data.class_names import class_name
from r2mm.data.formats.files import name_of, read_text
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import Listing, read_list
from r2mm.data.splits import split_named
from r2mm.errors import UserError

_MAX_BYTES = 5_000_000
_MAX_CLASSES = 100_000


def find_config(folder: Folder) -> tuple[str, dict[str, Any]]:
    configs = {}
    for path in folder.ending_in(".yaml", ".yml"):
        text = read_text(path, _MAX_BYTES)
        if not any(key in text for key in ("names", "nc:", "train:")):
            continue
        try:
            # This loader builds only text, lists and dicts, so classes called `no` or `01` keep their names.
            config = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(config, dict) and ("names" in config or _has_splits(config)):
            configs[path] = config
    configs = {path: config for path, config in configs.items() if "names" in config} or configs
    if len(configs) > 1:
        first, second, *_ = map(folder.relative, configs)
        raise UserError(f"{folder.root} has both {first} and {second}; give the path of the one to use")
    return next(iter(configs.items()), ("", {}))


def _has_splits(config: dict[str, Any]) -> bool:
    """A trainer's own settings may have a `train` too, but it is no path."""
    train = config.get("train")
    return isinstance(train, str | list) and ("nc" in config or ("val" in config and "/" in str(train)))


def configured_names(path: str, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names", {})
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(n.isdecimal() and isinstance(v, str) for n, v in names.items()):
        raise UserError(f"{path}: `names` must be a list of names, or numbers with their names")
    if names and config.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: `nc` is not the number of names, which is {len(names)}")
    return {int(number): class_name(name) for number, name in names.items()}


def numbered_names(path: str, config: dict[str, Any]) -> dict[int, str]:
    """For a file that gives only the number of classes."""
    count = str(config.get("nc", 0))
    if not count.isdecimal() or int(count) > _MAX_CLASSES:
        raise UserError(f"{path}: `nc` must be the number of classes")
    return {number: str(number) for number in range(int(count))}


def configured_splits(folder: Folder, path: str, config: dict[str, Any]) -> list[Listing]:
    places = []
    for key, entries in config.items():
        if not (split := split_named(key)):
            continue
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(f"{path}: `{key}` must be a path or a list of paths")
            if entry in ("", "null", "~"):
                continue
            if place := _locate(Path(path).parent, config.get("path"), entry):
                places.append((split, place))
            elif split == "train":
                raise UserError(f"{path}: `{key}` is {entry}, which does not exist")
            else:
                folder.note(f"splits in {name_of(path)} that do not exist, left out", entry)
    for _, place in places:
        if not place.is_relative_to(folder.root):
            _add_outside(folder, place)
    images = sorted(folder.images)
    return [
        read_list(folder, str(place), split) if place.is_file() else (split, str(place), _inside(images, place))
        for split, place in places
    ]


def _inside(ordered: list[str], place: Path) -> list[str]:
    return ordered[bisect(ordered, f"{place}{os.sep}") : bisect(ordered, f"{place}{chr(ord(os.sep) + 1)}")]


def _locate(home: Path, base: object, entry: str) -> Path | None:
    """Where a path in data.yaml leads: as it is written, or else with its stale start cut off."""
    base, entry = (base if isinstance(base, str) else "").replace("\\", "/"), entry.replace("\\", "/")
    stated = Path(os.path.normpath(home / os.path.expanduser(base) / os.path.expanduser(entry)))  # noqa: PTH111
    start, end = ([part for part in text.split("/") if part not in ("", ".", "..")] for text in (base, entry))
    parts = start + end
    tails = [home.joinpath(*parts[cut:]) for cut in range(len(parts))]
    if start and stated != home.joinpath(*end) and os.path.isdir(stated.parent) and len(end) > 1:  # noqa: PTH112
        return stated if stated.exists() else None  # `path` is sound, so a namesake here is another set's
    # Roboflow writes ../train/images for its own folder, whatever lies beside that.
    is_roboflow = not base and entry.startswith("../") and len(end) == 2 and split_named(end[0])
    places = [*(tails[:1] if is_roboflow else []), stated, *tails]
    # A bare `images` at the end of a longer path could be any split's.
    if len(end) > 1 and end[-1] == "images" and split_named(end[-2], strict=False) in ("val", "test"):
        places.pop()
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110 (never raises)


def _add_outside(folder: Folder, place: Path) -> None:
    """List a split that lies outside the folder, and the `labels` that mirror its `images`."""
    images = place if place.is_dir() else place.parent
    before, found, after = f"{images.as_posix()}/".rpartition("/images/")
    folder.add(images)
    if found and (labels := Path(before, "labels", after)).is_dir():
        folder.add(labels)
