"""The answer of `bench`, and its rows as CSV."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainprobe.commands.describe import common
from trainprobe.commands.describe.common import digits, size
from trainprobe.commands.describe.result import Result
from trainprobe.records.bench import Comparison, Recommendation, Row
from trainprobe.records.wording import count
from trainprobe.render.blocks import (
    Answer,
    Bar,
    Bars,
    Block,
    Code,
    Heading,
    Note,
    Notes,
    Paragraph,
    Table,
    Toned,
    as_details,
)
from trainprobe.render.spreadsheet import to_csv
from trainprobe.units import format_duration

_HEADERS = ("Mode", "ms/batch", "ms/sample", "samples/s", "speed-up", "peak", "TFLOP/s", "error")
_COMPARED = ("Case", "Mode", "Batch", "earlier ms", "ms", "ratio", "change")
_CHOSEN = ("Case", "use", "ms/batch", "speed-up", "error")
_SHOWN_CONTESTS = 2  # with more, each gets one line and its table is a detail
_NOTABLE_SETUP = 0.1  # seconds


@dataclass(kw_only=True)
class BenchResult(Result):
    command: str = "bench"
    rows: list[Row]
    tolerance: float
    recommendations: list[Recommendation] = field(default_factory=list)
    fail_slower: float | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    reason: str = ""  # why the answer is incomplete
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    traceback: str = ""
    output: str = ""

    @property
    def exit_status(self) -> int:
        if any(each.regression for each in self.comparisons):
            return 1
        if self.reason:
            return 3
        if any(row.status == "ok" for row in self.rows):
            return 0
        return 1 if any(row.status in ("oom", "non-finite") for row in self.rows) else 3

    def blocks(self) -> Iterator[Block]:
        contests = list(_contests(self))
        if self.reason:
            yield Answer("CANNOT TELL", "unsure", f" for {_title(self)}", self.reason)
        else:
            yield _headline(self)
        is_long = len(contests) > _SHOWN_CONTESTS
        if is_long:
            yield Table(_CHOSEN, [_chosen(advice, rows) for advice, rows in contests], left=2)
            if any(advice.mode and not advice.accuracy_measured for advice, _ in contests):
                yield Paragraph("Errors were not measured, so these choices rest on speed alone.")
        for advice, rows in contests:
            yield from as_details(_contest(advice, rows), when=is_long)
        codes = Counter(("\n".join(each.code), each.mode) for each, _ in contests if each.code)
        for index, ((code, mode), _) in enumerate(codes.most_common()):
            yield Code(code, f"To use {mode}:", is_detail=is_long and index > 0)
        yield Table(_COMPARED, [_compared(each) for each in self.comparisons], left=2)
        yield from common.last_words(self.output, self.traceback)
        closing = common.warnings(self.warnings) + common.assumptions(self.assumptions)
        yield Notes(closing + common.files(self))


def bench_csv(result: BenchResult) -> str:
    """The rows under their JSON keys, with the range in two columns."""
    keys = [field.name for field in dataclasses.fields(Row) if field.name != "ms_per_batch_range"]
    rows = [
        [*(getattr(row, key) for key in keys), *(row.ms_per_batch_range or (None, None))]
        for row in result.rows
    ]
    return to_csv([*keys, "ms_per_batch_low", "ms_per_batch_high"], rows)


def _title(result: BenchResult) -> str:
    facts = result.environment
    title = result.target + (f" on {facts['device']}" if "device" in facts else "")
    return title + (f", torch {facts['torch']}" if "torch" in facts else "")


def _headline(result: BenchResult) -> Answer:
    basis = "".join(f" ({row.basis})" for row in result.rows[:1])
    where = f" for {_title(result)}{basis}"
    if slower := sum(each.regression for each in result.comparisons):
        return Answer("SLOWER", "bad", f"{where}: {count(slower, 'row')} regressed")
    modes = list(dict.fromkeys(advice.mode for advice in result.recommendations if advice.mode))
    if not modes:
        return Answer("NO RECOMMENDATION", "warn", where)
    return Answer(f"USE {modes[0] if len(modes) == 1 else 'the modes below'}", "good", where)


def _contest(advice: Recommendation, rows: list[Row]) -> Iterator[Block]:
    yield Heading(_heading(rows[0]))
    yield Table(*_figures(rows))
    yield Bars("Time for a batch, and its spread", list(_bars(rows, advice)), figure_only=True)
    choice = Note(_choice(advice), advice.reason, "good" if advice.mode else "bad")
    yield Notes([*(Note(mode, text, "warn") for mode, text in _remarks(rows)), choice])


def _chosen(advice: Recommendation, rows: list[Row]) -> list[object]:
    """A contest in one line."""
    row = next((row for row in rows if row.mode == advice.mode), None)
    cells = dict(zip(_HEADERS, _cells(row), strict=True)) if row else {}
    mode = Toned(advice.mode or "none", "good" if advice.mode else "bad")
    case = f"{advice.case}, batch {advice.batch_size}, {advice.device}"
    return [case, mode, *(cells.get(name, "-") for name in _CHOSEN[2:])]


def _contests(result: BenchResult) -> Iterator[tuple[Recommendation, list[Row]]]:
    for advice in result.recommendations:
        key = (advice.case, advice.batch_size, advice.device)
        if rows := [row for row in result.rows if (row.case, row.batch_size, row.device) == key]:
            yield advice, rows


def _heading(row: Row) -> str:
    return f"{row.case}, batch {row.batch_size}, {row.step}, {row.basis} on {row.device}"


def _bars(rows: list[Row], advice: Recommendation) -> Iterator[Bar]:
    for row in rows:
        if time := row.ms_per_batch:
            colour = "good" if row.mode == advice.mode else ""
            yield Bar(row.mode, time, f"{digits(time)} ms", colour, row.ms_per_batch_range)


def _figures(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Headers and cells. At batch 1 the time per sample would only repeat the one before."""
    kept = [i for i, name in enumerate(_HEADERS) if name != "ms/sample" or rows[0].batch_size > 1]
    return [_HEADERS[i] for i in kept], [[cells[i] for i in kept] for cells in map(_cells, rows)]


def _cells(row: Row) -> list[str]:
    speedup = "-" if row.speedup is None else f"{row.speedup:.2f}x"
    error = "-" if row.max_error is None else f"{row.max_error:.1e}" if row.max_error else "0"
    return [
        row.mode,
        row.status if row.ms_per_batch is None else digits(row.ms_per_batch) + _spread(row),
        digits(row.ms_per_sample),
        digits(row.samples_per_second),
        "tie" if row.standing == "tie" else speedup,
        size(row.peak_bytes),
        digits(row.tflops),
        "non-finite" if row.status == "non-finite" else error,
    ]


def _spread(row: Row) -> str:
    if not row.ms_per_batch or row.ms_per_batch_range is None:
        return ""
    low, high = row.ms_per_batch_range
    return f" \N{PLUS-MINUS SIGN}{(high - low) / 2 / row.ms_per_batch:.0%}"


def _remarks(rows: list[Row]) -> Iterator[tuple[str, str]]:
    """What the table has no column for. Modes with the same remark share a line."""
    remarks: dict[str, list[str]] = {}
    for row in rows:
        words = [row.note] if row.note else []
        prepares = "compile" in row.mode or "autotune" in row.mode
        if row.setup_seconds and (prepares or row.setup_seconds > _NOTABLE_SETUP):
            words.append(f"The first call takes {format_duration(row.setup_seconds)} more.")
        if row.fp16_headroom is not None and row.fp16_headroom >= 1:
            words.append(f"Activations can grow {digits(row.fp16_headroom)}x before overflow.")
        if words:
            remarks.setdefault(" ".join(words), []).append(row.mode)
    for text, modes in remarks.items():
        yield ("every mode" if len(modes) == len(rows) > 1 else "\n".join(modes)), text


def _choice(advice: Recommendation) -> str:
    return f"Use {advice.mode}." if advice.mode else "No recommendation."


def _compared(each: Comparison) -> list[object]:
    ratio = "-" if each.ratio is None else f"{each.ratio:.2f}"
    change = Toned("REGRESSION", "bad") if each.regression else each.change
    times = digits(each.earlier_ms), digits(each.ms)
    return [each.case, each.mode, each.batch_size, *times, ratio, change]
