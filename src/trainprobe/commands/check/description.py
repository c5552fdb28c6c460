"""The answer of `check`."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.commands.describe import common
from trainprobe.commands.describe.common import TONES, duration, size, toned
from trainprobe.commands.describe.result import Result
from trainprobe.records.checks import Evidence, Export, Probe
from trainprobe.render.blocks import Answer, Block, Note, Notes, Table, Tone

_HEADLINES: dict[int, tuple[str, Tone]] = {
    0: ("PASSED", "good"),
    1: ("FAILED", "bad"),
    3: ("CANNOT TELL", "unsure"),
}


@dataclass(kw_only=True)
class CheckResult(Evidence, Result):
    command: str = "check"

    @property
    def exit_status(self) -> int:
        if any(check.status == "fail" for check in self.checks):
            return 1
        passed = {check.name for check in self.checks if check.status == "pass"}
        return 0 if passed and passed.issuperset(self.required) else 3

    def blocks(self) -> Iterator[Block]:
        statuses = [check.status for check in self.checks]
        tally = ", ".join(
            f"{statuses.count(s)} {s}" for s in ("pass", "fail", "skip") if s in statuses
        )
        text = f" on {self.device} ({self.basis}): {tally}"
        yield Answer(*_HEADLINES[self.exit_status], text, self.reason)
        if not self.reason:
            yield Notes(
                [Note(f"{c.status}  {c.name}", c.detail, TONES[c.status]) for c in self.checks]
            )
        headers = ["Training step", "shape", "warm-up", "measured", "loss", "memory"]
        yield Table(headers, [_probe_row(probe) for probe in self.probes], left=2)
        yield from map(_export_table, self.exports)
        yield from common.last_words(self.output, self.traceback)
        yield Notes([*_remarks(self), *common.files(self)])


def _probe_row(probe: Probe) -> tuple[str, ...]:
    shown = duration(probe.warmup_seconds), duration(probe.step_seconds)
    return probe.case, probe.shape, *shown, _number(probe.loss, 4), size(probe.peak_bytes)


def _export_table(export: Export) -> Table:
    rows = [
        (
            case.case,
            case.shape,
            _number(case.max_difference, 2),
            {True: "same", False: "differs", None: "-"}[case.argmax_agrees],
            toned(case.status),
        )
        for case in export.cases
    ]
    return Table([f"ONNX, {export.model}", "shape", "difference", "argmax", ""], rows, left=2)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _remarks(result: CheckResult) -> Iterator[Note]:
    yield from common.warnings(result.warnings)
    for probe in result.probes:
        if probe.error:
            yield Note("Warning", f"No step was measured at {probe.shape}. {probe.error}", "warn")
    if result.parameters is not None:
        revision = f" at revision {result.revision}" if result.revision else ""
        counts = f"{result.parameters:,} parameters ({result.trainable_parameters:,} trainable)"
        yield Note("Model", f"{result.model}{revision}, {counts}, {result.precision}.")
    versions = (f"{name} {text}" for name, text in result.environment.items() if name != "platform")
    yield Note("Versions", ", ".join(versions))
    yield from common.assumptions(result.assumptions)
    if result.kept:
        yield Note("Kept", ", ".join(result.kept))
