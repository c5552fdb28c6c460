"""Pieces that the reports of several commands share."""

from collections.abc import Iterable, Iterator

from trainprobe.commands.describe.result import Result
from trainprobe.records.wording import listed
from trainprobe.render.blocks import Block, Code, Note, Tone, Toned
from trainprobe.units import format_duration, format_size

TONES: dict[str, Tone] = {
    "fits": "good", "tight": "warn", "oom": "bad", "unknown": "unsure",
    "pass": "good", "skip": "warn", "fail": "bad",
}  # fmt: skip

_OUTPUT_LINES = 20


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
    return [Note("Assumes", text) for text in dict.fromkeys(texts)]


def files(result: Result) -> list[Note]:
    """What the program would have written, and what stopped it."""
    if not result.protection:
        return []
    kept = f"Kept from your disk: {listed(result.redirected)}. " if result.redirected else ""
    return [Note("Files", f"{kept}Protection: {result.protection}.")]
