"""The parts that a report is made of. Each result is described once, and rendered in any format.

All text here is literal: renderers escape it, so names from the user's code never become markup.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trainprobe.records.results import Timeline

Tone = Literal["good", "warn", "bad", "unsure", "quiet", "strong", ""]

_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class _Part:
    # The terminal shows it only with --details, and a page puts it after the rest.
    is_detail: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Toned:
    """A table's cell that stands out."""

    text: str
    tone: Tone

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Answer(_Part):
    """The verdict: one word, the rest of its line, and why."""

    word: str
    tone: Tone
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Heading(_Part):
    text: str


@dataclass(frozen=True)
class Paragraph(_Part):
    text: str


@dataclass(frozen=True)
class Code(_Part):
    """Lines to copy, or a program's own words."""

    text: str
    title: str = ""


@dataclass(frozen=True)
class Table(_Part):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: int = 1  # so many columns hold words, and the rest figures
    words: Sequence[int] = ()  # later columns that hold words too


@dataclass(frozen=True)
class Note(_Part):
    label: str
    text: str
    tone: Tone = "quiet"


@dataclass(frozen=True)
class Notes(_Part):
    notes: Sequence[Note]


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str  # the value, as it is shown
    colour: str = ""  # a memory category or a tone
    spread: tuple[float, float] | None = None


@dataclass(frozen=True)
class Bars(_Part):
    title: str
    bars: Sequence[Bar]
    total: tuple[str, str, str] | None = None  # a closing line: label, figure, remark
    figure_only: bool = False  # a table says the same, so text formats leave it out


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Curve(_Part):
    """A figure against batch size. Only HTML draws it."""

    title: str
    points: Sequence[Point]
    unit: Literal["bytes", "count"]
    capacity: int | None = None


@dataclass(frozen=True)
class Line(_Part):
    """A number along the steps of a run. Only HTML draws it."""

    title: str
    steps: Sequence[int]
    values: Sequence[float]
    holds: bool = False  # each value stands until the next


@dataclass(frozen=True)
class MemoryOverTime(_Part):
    """Only HTML draws it."""

    title: str
    timeline: Timeline
    capacity: int | None = None


Block = Answer | Heading | Paragraph | Code | Table | Notes | Bars | Curve | Line | MemoryOverTime


def as_details(blocks: Iterable[Block], when: bool = True) -> list[Block]:
    return [replace(block, is_detail=block.is_detail or when) for block in blocks]


def split(blocks: Iterable[Block]) -> tuple[list[Block], list[Block]]:
    """What the default view shows, and the details. Neither holds an empty block."""
    parts: tuple[list[Block], list[Block]] = [], []
    for block in blocks:
        if isinstance(block, Notes) and not block.is_detail:
            for is_detail, part in enumerate(parts):
                part.append(Notes([note for note in block.notes if note.is_detail == is_detail]))
        else:
            parts[block.is_detail].append(block)
    return list(filter(_has_content, parts[0])), list(filter(_has_content, parts[1]))


def _has_content(block: Block) -> bool:
    return all(getattr(block, name, True) for name in ("rows", "notes", "bars", "points"))


def literal(text: object) -> str:
    """Without the control codes that a terminal would obey."""
    return _CONTROLS.sub("", str(text))


def holds_words(table: Table, column: int) -> bool:
    return column < table.left or column in table.words
