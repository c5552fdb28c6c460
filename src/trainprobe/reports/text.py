"""Building blocks for the terminal. Text from the user's code is never read as markup."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from trainprobe.data.results import Result
from trainprobe.units import format_size

COLOURS = {"fits": "green", "tight": "yellow", "oom": "red", "unknown": "magenta"}

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LISTED_FILES = 5


def plain(text: object, style: str = "") -> Text:
    """Text without markup, and without control codes that a terminal would obey."""
    return Text(_ESCAPES.sub("", str(text)), style=style)


def size(value: int | None) -> str:
    return "-" if value is None else "-" * (value < 0) + format_size(abs(value))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Group:
    """The first `left` columns hold words, and the rest figures."""
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for position, header in enumerate(headers):
        grid.add_column(
            plain(header), justify="left" if position < left else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return Group("", Padding(grid, (0, 0, 0, 2), expand=False))


def notes(lines: Iterable[tuple[str, str, str]]) -> RenderableType:
    """Labelled paragraphs, from (label, style, text)."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, style, text in lines:
        grid.add_row(Text(label, style=style), plain(text))
    return Group("", grid) if grid.row_count else Group()


def files_note(result: Result) -> list[tuple[str, str, str]]:
    """What the program would have written, and what stopped it."""
    if not result.protection:
        return []
    paths = result.redirected
    listed = ", ".join(paths[:_LISTED_FILES])
    listed += f" and {len(paths) - _LISTED_FILES} more" if len(paths) > _LISTED_FILES else ""
    text = f"Kept from your disk: {listed}. " if paths else ""
    return [("Files", "dim", f"{text}Protection: {result.protection}.")]
