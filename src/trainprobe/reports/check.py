"""The answer of `check`, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from trainprobe.data.checks import CheckResult, Export, Probe
from trainprobe.reports.text import files_note, notes, plain, size, table
from trainprobe.units import format_duration

_COLOURS = {"pass": "green", "fail": "red", "skip": "yellow"}
_HEADLINES = {0: ("PASSED", "green"), 1: ("FAILED", "red"), 3: ("CANNOT TELL", "magenta")}
_OUTPUT_LINES = 20


def show_check(result: CheckResult) -> RenderableType:
    word, colour = _HEADLINES[result.exit_status]
    statuses = [check.status for check in result.checks]
    tally = ", ".join(f"{statuses.count(s)} {s}" for s in _COLOURS if s in statuses)
    headline = plain(word, f"bold {colour}")
    headline.append(plain(f" on {result.device} ({result.basis}): {tally}", "not bold default"))
    parts: list[RenderableType] = [headline]
    if result.reason:
        parts.append(plain(result.reason))
    else:
        rows = [(f"{c.status:<4}  {c.name}", _COLOURS[c.status], c.detail) for c in result.checks]
        parts.append(notes(rows))
    if result.probes:
        headers = ["Training step", "shape", "warm-up", "measured", "loss", "memory"]
        parts.append(table(headers, map(_probe_row, result.probes), left=2))
    parts += map(_export_table, result.exports)
    return Group(*parts, *_last_words(result), notes([*_remarks(result), *files_note(result)]))


def _probe_row(probe: Probe) -> tuple[str, ...]:
    times = (probe.warmup_seconds, probe.step_seconds)
    shown = ("-" if seconds is None else format_duration(seconds) for seconds in times)
    return probe.case, probe.shape, *shown, _number(probe.loss, 4), size(probe.peak_bytes)


def _export_table(export: Export) -> RenderableType:
    rows = [
        (
            case.case,
            case.shape,
            _number(case.max_difference, 2),
            {True: "same", False: "differs", None: "-"}[case.argmax_agrees],
            plain(case.status, _COLOURS[case.status]),
        )
        for case in export.cases
    ]
    return table([f"ONNX, {export.model}", "shape", "difference", "argmax", ""], rows, left=2)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _last_words(result: CheckResult) -> Iterator[RenderableType]:
    if lines := result.output.replace("\r", "\n").strip().splitlines()[-_OUTPUT_LINES:]:
        yield plain("\nIts last output:", "bold")
        yield plain("\n".join(lines), "dim")
    if result.traceback:
        yield plain("\n" + result.traceback.rstrip())


def _remarks(result: CheckResult) -> Iterator[tuple[str, str, str]]:
    for text in result.warnings:
        yield "Warning", "yellow", text
    for probe in result.probes:
        if probe.error:
            yield "Warning", "yellow", f"No step was measured at {probe.shape}. {probe.error}"
    if result.parameters is not None:
        revision = f" at revision {result.revision}" if result.revision else ""
        counts = f"{result.parameters:,} parameters ({result.trainable_parameters:,} trainable)"
        yield "Model", "dim", f"{result.model}{revision}, {counts}, {result.precision}."
    versions = (f"{name} {text}" for name, text in result.environment.items() if name != "platform")
    yield "Versions", "dim", ", ".join(versions)
    for text in result.assumptions:
        yield "Assumes", "dim", text
    if result.kept:
        yield "Kept", "dim", ", ".join(result.kept)
