"""The answer of `bench`: for the terminal, as CSV and as Markdown."""

import dataclasses
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table

from trainprobe.data.bench import BenchResult, Comparison, Recommendation, Row
from trainprobe.reports import markup
from trainprobe.reports.spreadsheet import to_csv
from trainprobe.reports.text import files_note, notes, plain, size, table
from trainprobe.units import format_duration

_HEADERS = ("Mode", "ms/batch", "ms/sample", "samples/s", "speed-up", "peak", "TFLOP/s", "error")
_COMPARED = ("Case", "Mode", "Batch", "earlier ms", "ms", "ratio", "change")
_NOTABLE_SETUP = 0.1  # seconds
_OUTPUT_LINES = 20


def show_bench(result: BenchResult) -> RenderableType:
    parts: list[RenderableType] = [plain(_title(result), "bold")]
    shown: list[list[str]] = []
    for advice, rows in _contests(result):
        parts += [plain("\n" + _heading(rows[0]), "bold"), _table(rows)]
        lines = [(f"  {mode}", "yellow", text) for mode, text in _remarks(rows)]
        lines.append(
            (f"  {_choice(advice)}", "bold green" if advice.mode else "red", advice.reason)
        )
        parts.append(notes(lines))
        if advice.code and advice.code not in shown:
            shown.append(advice.code)
            parts.append(plain("\n".join(f"    {line}" for line in advice.code), "cyan"))
    if result.comparisons:
        parts.append(table(_COMPARED, map(_compared, result.comparisons), left=2))
    if output := result.output.replace("\r", "\n").strip().splitlines()[-_OUTPUT_LINES:]:
        parts += [plain("\nIts last output:", "bold"), plain("\n".join(output), "dim")]
    if result.traceback:
        parts.append(plain("\n" + result.traceback.rstrip()))
    return Group(*parts, notes([*_closing(result), *files_note(result)]))


def bench_csv(result: BenchResult) -> str:
    """The rows under their JSON keys, with the range in two columns."""
    keys = [field.name for field in dataclasses.fields(Row) if field.name != "ms_per_batch_range"]
    rows = [
        [*(getattr(row, key) for key in keys), *(row.ms_per_batch_range or (None, None))]
        for row in result.rows
    ]
    return to_csv([*keys, "ms_per_batch_low", "ms_per_batch_high"], rows)


def bench_markdown(result: BenchResult) -> str:
    escape = markup.escape
    blocks = [f"# {escape(_title(result))}"]
    for advice, rows in _contests(result):
        blocks += [f"## {escape(_heading(rows[0]))}", markup.table(*_figures(rows))]
        blocks.append("\n".join(f"- {escape(m)}: {escape(text)}" for m, text in _remarks(rows)))
        blocks.append(f"**{escape(_choice(advice))}** {escape(advice.reason)}")
        if advice.code:
            blocks.append(markup.code_block("\n".join(advice.code), "python"))
    if result.comparisons:
        compared = markup.table(_COMPARED, map(_compared, result.comparisons), left=2)
        blocks += ["## Compared with the earlier result", compared]
    blocks.append("\n".join(f"- **{name}:** {escape(text)}" for name, _, text in _closing(result)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _title(result: BenchResult) -> str:
    facts = result.environment
    title = result.target + (f" on {facts['device']}" if "device" in facts else "")
    return title + (f", torch {facts['torch']}" if "torch" in facts else "")


def _contests(result: BenchResult) -> Iterator[tuple[Recommendation, list[Row]]]:
    for advice in result.recommendations:
        key = (advice.case, advice.batch_size, advice.device)
        yield advice, [row for row in result.rows if (row.case, row.batch_size, row.device) == key]


def _heading(row: Row) -> str:
    return f"{row.case}, batch {row.batch_size}, {row.step}, {row.basis} on {row.device}"


def _table(rows: list[Row]) -> RenderableType:
    """Set tightly, with headers on two lines, so that it fits in 80 columns."""
    headers, lines = _figures(rows)
    grid = Table(box=None, header_style="bold", pad_edge=False, collapse_padding=True)
    grid.add_column(headers[0], no_wrap=True)
    for header in headers[1:]:
        stacked = header.replace("/", "\n/").replace("-", "\n-")
        grid.add_column(stacked, justify="right", overflow="fold")
    for cells in lines:
        grid.add_row(*map(plain, cells))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _figures(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Headers and cells. At batch 1 the time per sample would only repeat the one before."""
    kept = [i for i, name in enumerate(_HEADERS) if name != "ms/sample" or rows[0].batch_size > 1]
    return [_HEADERS[i] for i in kept], [[cells[i] for i in kept] for cells in map(_cells, rows)]


def _cells(row: Row) -> list[str]:
    speedup = "-" if row.speedup is None else f"{row.speedup:.2f}x"
    error = "-" if row.max_error is None else f"{row.max_error:.1e}" if row.max_error else "0"
    return [
        row.mode,
        row.status if row.ms_per_batch is None else _digits(row.ms_per_batch) + _spread(row),
        _digits(row.ms_per_sample),
        _digits(row.samples_per_second),
        "tie" if row.standing == "tie" else speedup,
        size(row.peak_bytes),
        _digits(row.tflops),
        "non-finite" if row.status == "non-finite" else error,
    ]


def _spread(row: Row) -> str:
    if not row.ms_per_batch or row.ms_per_batch_range is None:
        return ""
    low, high = row.ms_per_batch_range
    return f" \N{PLUS-MINUS SIGN}{(high - low) / 2 / row.ms_per_batch:.0%}"


def _digits(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _remarks(rows: list[Row]) -> Iterator[tuple[str, str]]:
    """What the table has no column for. Modes with the same remark share a line."""
    remarks: dict[str, list[str]] = {}
    for row in rows:
        words = [row.note] if row.note else []
        prepares = "compile" in row.mode or "autotune" in row.mode
        if row.setup_seconds and (prepares or row.setup_seconds > _NOTABLE_SETUP):
            words.append(f"The first call takes {format_duration(row.setup_seconds)} more.")
        if row.fp16_headroom is not None and row.fp16_headroom >= 1:
            words.append(f"Activations can grow {_digits(row.fp16_headroom)}x before overflow.")
        if words:
            remarks.setdefault(" ".join(words), []).append(row.mode)
    for text, modes in remarks.items():
        yield ("every mode" if len(modes) == len(rows) > 1 else "\n  ".join(modes)), text


def _choice(advice: Recommendation) -> str:
    return f"Use {advice.mode}." if advice.mode else "No recommendation."


def _compared(each: Comparison) -> list[object]:
    ratio = "-" if each.ratio is None else f"{each.ratio:.2f}"
    change = "REGRESSION" if each.regression else each.change
    times = _digits(each.earlier_ms), _digits(each.ms)
    return [each.case, each.mode, each.batch_size, *times, ratio, change]


def _closing(result: BenchResult) -> Iterator[tuple[str, str, str]]:
    if result.reason:
        yield "Cannot tell", "bold magenta", result.reason
    for text in result.warnings:
        yield "Warning", "yellow", text
    for text in result.assumptions:
        yield "Assumes", "dim", text
