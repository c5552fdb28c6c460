"""A benchmark beside an earlier one."""

from dataclasses import dataclass, field

from trainprobe.commands.bench.description import BenchResult
from trainprobe.records.bench import Comparison, Row
from trainprobe.records.modes import Mode, parse_mode

_MACHINE = {
    "device": "the device",
    "cpu": "the CPU",
    "threads": "the thread count",
    "torch": "torch",
    "cuda": "CUDA",
    "cudnn": "cuDNN",
}


@dataclass(frozen=True)
class BaselineRow:
    """None is what the file does not say."""

    case: str
    mode: Mode
    batch_size: int
    ms: float
    ms_range: tuple[float, float] | None = None
    step: str | None = None
    device: str | None = None
    basis: str | None = None


@dataclass(frozen=True)
class Baseline:
    rows: list[BaselineRow]
    target: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def compare(result: BenchResult, baseline: Baseline) -> None:
    """Add the comparisons to the result, with what makes them doubtful."""
    pairs = [(row, old) for row in result.rows if (old := _match(row, baseline.rows))]
    for row, old in pairs:
        if row.status not in ("unsupported", "not-predicted"):
            result.comparisons.append(_compare(row, old, result.fail_slower))
    result.warnings += [*baseline.warnings, *_differences(result, baseline)]
    if any(old.basis not in (None, row.basis) for row, old in pairs):
        result.warnings.append("The comparison mixes measured and simulated times.")
    if not result.comparisons:
        text = "No row has the case, mode, batch size and step of a row in the earlier file."
        if result.fail_slower is None:
            result.warnings.append(text)
        else:
            result.reason = result.reason or text
    elif unmatched := len(set(baseline.rows) - {old for _, old in pairs}):
        result.warnings.append(f"{unmatched} of the earlier file's rows were not run again.")


def _match(row: Row, rows: list[BaselineRow]) -> BaselineRow | None:
    key = (row.case.lower(), parse_mode(row.mode), row.batch_size)
    alike = [
        old
        for old in rows
        if (old.case.lower(), old.mode, old.batch_size) == key and old.step in (None, row.step)
    ]
    return min(alike, key=lambda old: old.device != row.device, default=None)


def _compare(row: Row, old: BaselineRow, limit: float | None) -> Comparison:
    """Separate runs cannot be paired by round, so a change must part their ranges."""
    found = Comparison(row.case, row.mode, row.batch_size, row.device, old.ms, None, None, "broken")
    if row.ms_per_batch is None or row.ms_per_batch_range is None:
        found.regression = limit is not None
        return found
    found.ms, found.ratio = row.ms_per_batch, row.ms_per_batch / old.ms
    low, high = row.ms_per_batch_range
    old_low, old_high = old.ms_range or (old.ms, old.ms)
    if row.basis == old.basis == "simulated":  # the model has an error, but no noise
        low = high = row.ms_per_batch
        old_low = old_high = old.ms
    found.change = "slower" if low > old_high else "faster" if high < old_low else "tie"
    found.regression = limit is not None and found.change == "slower" and found.ratio > 1 + limit
    return found


def _differences(result: BenchResult, baseline: Baseline) -> list[str]:
    now, then = result.environment, baseline.environment
    changes = [
        f"{words} was {then[key]} and is {now[key]}"
        for key, words in _MACHINE.items()
        if key in now and key in then and now[key] != then[key]
    ]
    found = [f"The machines differ: {'; '.join(changes)}."] if changes else []
    if "device" not in then:
        found.append("The earlier file does not name its device, so the machines may differ.")
    if baseline.target and result.target and baseline.target != result.target:
        found.append(f"The earlier target was {baseline.target}.")
    return found
