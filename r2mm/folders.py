"""Output folders that never hold an earlier run's results: ``name``, ``name-2``, ``name-3`` and so on."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path


def _series(base: Path) -> Iterator[Path]:
    return (base if number == 1 else base.with_name(f"{base.name}-{number}") for number in count(1))


def new_folder(base: Path) -> Path:
    series = _series(base)
    while True:
        with suppress(FileExistsError):
            (folder := next(series)).mkdir(parents=True)
            return folder


def earlier_folders(base: Path) -> list[Path]:
    """The folders of the series that exist, oldest first."""
    numbered = {path.name.removeprefix(f"{base.name}-"): path for path in base.parent.glob("*-*")}
    return [base, *(numbered[number] for number in sorted(filter(str.isdecimal, numbered), key=int))]
