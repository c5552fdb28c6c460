"""From the timed calls of a preparation stage to what it makes, and in how long."""

import math
import statistics
from collections import Counter

from trainprobe.commands.speed.seconds import Seconds
from trainprobe.records.plan import Stage
from trainprobe.records.stage import Call, StageRun

_STANDARD_ERRORS = 2
_UNREPEATED = 0.5  # how far off a single timing is taken to be


def plan_stage(name: str, run: StageRun, budget: float | None, samples: int | None) -> Stage:
    """Give the budget or the samples. At least one call must have succeeded."""
    first, *later = costs = _seconds_per_success(run.calls)
    each = _mean(later or costs)
    setup = Seconds.measured(run.import_seconds) + Seconds.measured(first - each.likely)
    if samples is None:
        samples = max(math.floor(((budget or 0) - setup.high) / each.high), 0)
    total = setup + each * samples if samples else Seconds()
    return Stage(
        name=name,
        samples=samples,
        total_seconds=total.likely,
        total_range_seconds=(total.low, total.high),
        seconds_per_sample=each.likely,
        budget_seconds=budget,
        calls=len(run.calls),
        failures=failures(run.calls),
    )


def failures(calls: list[Call]) -> dict[str, int]:
    """By kind of error, each under its first message, the commonest first."""
    first: dict[str, str] = {}
    causes = (first.setdefault(c.failure.partition(":")[0], c.failure) for c in calls if c.failure)
    return dict(Counter(causes).most_common())


def _seconds_per_success(calls: list[Call]) -> list[float]:
    """Each with the failed calls before it, and the last with those after it too."""
    costs, pending = [], 0.0
    for call in calls:
        pending += call.seconds
        if not call.failure:
            costs.append(pending)
            pending = 0.0
    costs[-1] += pending
    return costs


def _mean(costs: list[float]) -> Seconds:
    mean = max(statistics.fmean(costs), 1e-9)
    if len(costs) < 2:
        error = _UNREPEATED * mean
    else:
        error = _STANDARD_ERRORS * statistics.stdev(costs) / math.sqrt(len(costs))
    least = Seconds.measured(mean)
    return Seconds(max(min(mean - error, least.low), 0), mean, max(mean + error, least.high))
