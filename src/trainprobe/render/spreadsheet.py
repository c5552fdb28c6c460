"""CSV in which text stays text: a spreadsheet runs none of it as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence

from trainprobe.render.blocks import literal

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms


def to_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """None becomes an empty cell, and numbers keep every digit."""
    stream = io.StringIO()
    # Quoted, text cannot be split into new cells where the separator is a semicolon.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in (headers, *rows):
        writer.writerow(map(_cell, row))
    return stream.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    # A reader that splits at semicolons does not see a quote that opens in mid-line.
    pieces = literal(" ".join(str(value).split())).split(";")
    return ";".join(f"'{p}" if p.lstrip('" ').startswith(_FORMULA_STARTS) else p for p in pieces)
