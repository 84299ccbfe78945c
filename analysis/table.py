"""A table of plain text, for the terminal and for the report."""

import math
import textwrap
from typing import NamedTuple

from ..redaction import redact, safe_text

NOTHING = "-"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""

    def text(self) -> str:
        cells = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join([printable(self.title), *lines, *textwrap.wrap(safe_text(self.caption), 110)])


def number(value: float | None, form: str, spread: float | None = None) -> str:
    if value is None or not math.isfinite(value):
        return NOTHING
    return format(value, form) + ("" if spread is None else f" ± {spread:{form.lstrip('+')}}")


def printable(text: str) -> str:
    """Return the text as one line, without the secrets of addresses and with control characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in redact(text))
