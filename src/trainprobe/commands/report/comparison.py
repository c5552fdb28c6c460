"""What differs between two results of one command."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from trainprobe.commands.describe.result import Result
from trainprobe.records.results import VERDICTS, Fit
from trainprobe.records.wording import gpu_label

Unit = Literal["bytes", "seconds", "count", "outcome"]
Figures = dict[tuple[str, str], tuple[Unit, Any]]  # by subject and name

_NOTABLE = 0.01
_NOTABLE_BYTES = 1 << 20
_GOOD = ("fits", "pass", "ok")
_BEST_FIRST = ("pass", "skip", "ok", *VERDICTS, "fail")  # of checks, a bench's rows and fits
_MORE_IS_BETTER = ("largest batch", "epochs")


@dataclass
class Difference:
    subject: str  # a GPU, a check or a benchmark's row
    name: str
    unit: Unit
    earlier: int | float | str | None
    now: int | float | str | None
    worse: bool


def changes(earlier: Result, now: Result) -> list[Difference]:
    old, new = _figures(earlier), _figures(now)
    in_both = {subject for subject, _ in old} & {subject for subject, _ in new}
    found = []
    for key, (unit, _) in (new | {k: v for k, v in old.items() if k not in new}).items():
        before, after = (side.get(key, (unit, None))[1] for side in (old, new))
        comparable = unit == "outcome" or (key[0] in in_both and None not in (before, after))
        if comparable and _differs(unit, before, after):
            found.append(Difference(*key, unit, before, after, _is_worse(key[1], before, after)))
    return found


def caveats(earlier: Result, now: Result) -> Iterator[str]:
    if earlier.target != now.target:
        yield f"The earlier result is for another target: {earlier.target}"
    for name in earlier.environment.keys() & now.environment.keys():
        if (before := earlier.environment[name]) != now.environment[name]:
            yield f"{name} was {before} and is {now.environment[name]}."


def _figures(result: Result) -> Figures:
    figures: Figures = {}
    for fit in getattr(result, "results", ()):
        subject = gpu_label(fit.gpu, fit.world_size)
        for name, figure in _of_fit(fit, result.command).items():
            figures[subject, name] = figure
    for check in getattr(result, "checks", ()):
        figures[check.name, "status"] = ("outcome", check.status)
    for row in getattr(result, "rows", ()):
        subject = f"{row.case}, {row.mode}, batch {row.batch_size}, {row.device}"
        figures[subject, "status"] = ("outcome", row.status)
        figures[subject, "time"] = ("seconds", row.ms_per_batch and row.ms_per_batch / 1000)
        figures[subject, "peak"] = ("bytes", row.peak_bytes)
    return figures


def _of_fit(fit: Fit, command: str) -> dict[str, tuple[Unit, Any]]:
    figures: dict[str, tuple[Unit, Any]] = {
        "verdict": ("outcome", fit.verdict),
        "largest batch" if command == "batch" else "batch size": ("count", fit.batch_size),
        "epochs": ("count", getattr(fit, "epochs", None)),
        "total time": ("seconds", getattr(fit, "total_seconds", None)),
        "step time": ("seconds", fit.step_seconds),
        "parameters": ("count", fit.parameters),
        "peak on the device": ("bytes", fit.peak_device_bytes),
    }
    parts = {"growth": 0} | fit.breakdown_bytes if fit.breakdown_bytes else {}
    parts |= {share.name: share.bytes for share in fit.largest_modules}
    return figures | {name.replace("_state", " state"): ("bytes", n) for name, n in parts.items()}


def _differs(unit: Unit, before: Any, after: Any) -> bool:
    if unit in ("outcome", "count"):
        return bool(before != after)
    least = max(_NOTABLE * before, _NOTABLE_BYTES if unit == "bytes" else 0)
    return bool(after != before and abs(after - before) >= least)


def _is_worse(name: str, before: Any, after: Any) -> bool:
    if before is None or after is None:
        return after not in _GOOD
    if isinstance(after, str):
        ranks = [
            _BEST_FIRST.index(x) if x in _BEST_FIRST else len(_BEST_FIRST) for x in (before, after)
        ]
        return ranks[1] > ranks[0]
    return bool(after < before if name in _MORE_IS_BETTER else after > before)
