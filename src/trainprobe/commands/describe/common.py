"""Pieces that the reports of several commands share."""

import os
import re
from collections.abc import Iterable, Iterator

from trainprobe.commands.describe.result import Result
from trainprobe.records.notices import kind_of
from trainprobe.records.wording import listed
from trainprobe.render.blocks import Block, Code, Note, Tone, Toned
from trainprobe.units import format_duration, format_size

TONES: dict[str, Tone] = {
    "fits": "good", "tight": "warn", "oom": "bad", "unknown": "unsure",
    "pass": "good", "skip": "warn", "fail": "bad",
}  # fmt: skip

_OUTPUT_LINES = 20
_ASSUMED = 2
_LIBRARIES = re.compile(r"\.lock$|[\\/]\.(cache|config|locks)([\\/]|$)")  # their locks and caches


def toned(outcome: str) -> Toned:
    """A verdict or a check's status, as a cell."""
    return Toned(outcome, TONES[outcome])


def size(value: int | None) -> str:
    return "-" if value is None else "-" * (value < 0) + format_size(abs(value))


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def duration_range(ends: tuple[float, float] | None) -> str:
    return " to ".join(map(format_duration, ends or ())) or "-"


def digits(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def last_words(output: str, traceback: str) -> Iterator[Block]:
    """What the program printed and raised before it failed."""
    if lines := output.replace("\r", "\n").strip().splitlines()[-_OUTPUT_LINES:]:
        yield Code("\n".join(lines), "Its last output:")
    if traceback:
        yield Code(traceback)


def warnings(texts: Iterable[str]) -> list[Note]:
    return [Note("Warning", text, "warn") for text in dict.fromkeys(texts)]


def assumptions(texts: Iterable[str]) -> list[Note]:
    """The first few that are about the program are shown by default."""
    found = list(dict.fromkeys(texts))
    shown = [text for text in found if kind_of(text) not in ("coverage", "capacity")][:_ASSUMED]
    return [Note("Assumes", text, is_detail=text not in shown) for text in found]


def files(result: Result) -> list[Note]:
    """What the program would have written, and what stopped it."""
    if not result.protection:
        return []
    own = [_relative(path) for path in result.redirected if not _LIBRARIES.search(path)]
    changed = [
        Note("Files", f"Its changes to {listed(_by_folder(own), 3)} were kept off your disk.")
    ]
    is_leaky = bool(own) and "can write" in result.protection
    guard = Note("Files", f"Protection: {result.protection}.", is_detail=not is_leaky)
    return [*changed * bool(own), guard]


def _by_folder(paths: list[str]) -> list[str]:
    """A folder with many changes, such as a checkpoint's, stands for its files."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        is_outside = os.path.isabs(path) or path.startswith(os.pardir + os.sep)
        key = os.path.dirname(path) if is_outside else path.partition(os.sep)[0]
        groups.setdefault(key, []).append(path)
    names = []
    for group in groups.values():
        names += group if len(group) <= 2 else [os.path.join(os.path.commonpath(group), "")]
    return names


def _relative(path: str) -> str:
    """From the working folder, unless that is the longer way."""
    try:
        return min(os.path.relpath(path), path, key=len)
    except ValueError:  # it is on another drive
        return path
