"""Users' text stays text, wherever we write it."""

import sys
import unicodedata
from collections.abc import Iterable


def printable(text: object) -> str:
    """Text with control characters spelled out, so that no terminal obeys them."""
    letters = (ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf") else c for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(letters).encode(encoding, "backslashreplace").decode(encoding)


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet does not take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def table(rows: Iterable[Iterable[object]]) -> str:
    """A Markdown table, aligned so that it also reads well in a terminal. The first row is the header."""
    cells = [[printable(cell).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
