"""Reading label files, and taking their names apart. Paths are plain strings, as Path is slow."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from r2mm.errors import UserError

MAX_JSON_BYTES = 2_000_000_000
MAX_TEXT_BYTES = 100_000_000

Row = TypeVar("Row")


def read_bytes(path: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise UserError(f"{path}: {size:,} bytes is over the limit of {limit:,} for such a file")
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def read_start(path: str) -> str:
    """Enough of a file, in any encoding, to tell its format by its ASCII words."""
    with blamed_on(path, "file"), open(path, "rb") as file:  # noqa: PTH123
        return file.read(16384).replace(b"\0", b"").decode(errors="replace").lstrip("\ufeff\ufffd")


def _decode(path: str, content: bytes) -> str:
    try:
        if b"\0" in content[:4]:  # UTF-16 with no byte-order mark
            raise UnicodeError
        return content.decode().removeprefix("\ufeff")
    except UnicodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    return _decode(path, read_bytes(path, limit))


def read_lines(path: str) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_rows(path: str, read_row: Callable[[list[str]], Row], headers: tuple[str, ...] = ()) -> list[Row]:
    """What `read_row` makes of each line's words. Its ValueError gets the line's number."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (fields := line.split()) and not line.lstrip().startswith(("#", *headers)):
            try:
                rows.append(read_row(fields))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
    return rows


def read_json(path: str, *keys: str) -> Any:
    """The file's content, or None if it has none of the `keys`, and so is JSON of another kind."""
    content = read_bytes(path, MAX_JSON_BYTES)
    letters = content.replace(b"\0", b"")  # of UTF-16 too, which is then refused by name
    if keys and letters.strip() and not any(f'"{key}"'.encode() in letters for key in keys):
        return None
    with blamed_on(path, "JSON"):
        return json.loads(_decode(path, content))


def read_xml(path: str, limit: int = MAX_TEXT_BYTES) -> Element:
    with blamed_on(path, "XML"):
        return fromstring(read_bytes(path, limit).lstrip())


@contextmanager
def blamed_on(path: str, kind: str) -> Iterator[None]:
    """Name the file in whatever goes wrong while its content is taken apart."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from None
    except KeyError as error:
        raise UserError(f"{path}: an entry has no {error}") from None
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError, ParseError) as error:
        raise UserError(f"{path}: not valid {kind}: {' '.join(str(error).split())}") from None


def name_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def stem_of(path: str) -> str:
    return name_of(path).rpartition(".")[0]


def parent_of(path: str) -> str:
    return path.rpartition(os.sep)[0]
