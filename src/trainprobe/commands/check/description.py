"""The answer of `check`."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.commands.describe import common
from trainprobe.commands.describe.common import TONES, duration, size, toned
from trainprobe.commands.describe.result import Result
from trainprobe.records.checks import Evidence, Export, Probe, Rates
from trainprobe.records.wording import listed
from trainprobe.render.blocks import Answer, Block, Line, Note, Notes, Table, Tone

_SHARES = (0, 0.01, 0.1, 0.25, 0.5, 0.75, 1)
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
        is_doubtful = self.strict and not self.complete
        return 0 if passed and passed.issuperset(self.required) and not is_doubtful else 3

    def blocks(self) -> Iterator[Block]:
        statuses = [check.status for check in self.checks]
        tally = ", ".join(
            f"{statuses.count(s)} {s}" for s in ("pass", "fail", "skip") if s in statuses
        )
        text = f" on {self.device} ({self.basis}): {tally}"
        late = [f"{listed(self.timed_out, 8)} ran out of time"] if self.timed_out else []
        if gaps := [*late, *self.incomplete_reasons * (self.exit_status != 1)]:
            text += f". INCOMPLETE: {'; '.join(gaps)}."
        yield Answer(*_HEADLINES[self.exit_status], text, self.reason)
        if not self.reason:
            yield Notes(
                [Note(f"{c.status}  {c.name}", c.detail, TONES[c.status]) for c in self.checks]
            )
        yield from _plots(self)
        headers = ["Training step", "shape", "warm-up", "measured", "loss", "memory"]
        yield Table(headers, [_probe_row(probe) for probe in self.probes], left=2, is_detail=True)
        yield from map(_export_table, self.exports)
        yield from common.last_words(self.output, self.traceback)
        yield Notes([*_remarks(self), *common.files(self)])


def _plots(result: CheckResult) -> Iterator[Block]:
    for title, first, losses in (
        ("Loss, by update", 1, result.losses),
        ("Loss on one fixed batch, by step", 0, result.fixed_batch_losses),
    ):
        yield Line(title, range(first, first + len(losses)), losses, is_detail=not first)
    for rates in result.learning_rates:
        start = rates.projected_from
        rest = f" (from {start:,}, by running its scheduler alone)" if start else ""
        title = f"Learning rate of {rates.optimizer}, by update{rest}"
        yield Line(
            title, rates.steps, rates.values, holds=True, is_detail=len(set(rates.values)) < 2
        )
    changing = [rates for rates in result.learning_rates if len(set(rates.values)) > 1]
    headers = ["Learning rate, through the run", *(f"{share:.0%}" for share in _SHARES), "updates"]
    yield Table(headers, [_rates_row(rates) for rates in changing])


def _rates_row(rates: Rates) -> list[str]:
    first, last = rates.steps[0], rates.steps[-1]
    places = (bisect_right(rates.steps, first + share * (last - first)) - 1 for share in _SHARES)
    return [rates.optimizer, *(f"{rates.values[at]:.2g}" for at in places), f"{last - first + 1:,}"]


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
    headers = [f"ONNX, {export.model}", "shape", "difference", "argmax", ""]
    is_fine = all(case.status != "fail" for case in export.cases)
    return Table(headers, rows, left=2, is_detail=is_fine)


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
    yield Note("Versions", ", ".join(versions), is_detail=True)
    yield from common.assumptions(result.assumptions)
    if result.kept:
        yield Note("Kept", ", ".join(result.kept))
