"""One verdict: the trials that it takes, from the first run to "how much would it need"."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainprobe.commands.speed.stopwatch import with_measured_step
from trainprobe.commands.verdict import doubting, machine, ranks
from trainprobe.commands.verdict.growth import Length
from trainprobe.commands.verdict.judge import is_oom, judge
from trainprobe.commands.verdict.ruling import with_gaps
from trainprobe.records.activity import Activity
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record, activity_of
from trainprobe.records.results import Fit
from trainprobe.records.trial import Pace, Target, Trial
from trainprobe.runner.runner import Runner
from trainprobe.runner.targets import command_line
from trainprobe.version import __version__

_SHORTENED = Notice("coverage", "Its loops had been thinned before it failed.")


@dataclass(frozen=True)
class Assessment:
    trial: Trial
    fit: Fit
    record: Record  # the one that the figures come from
    timed: Activity | None = None  # the run that the times come from, once there is one
    reach: Pace | None = None  # that is enough to get past where it ran out of memory

    @property
    def activity(self) -> Activity:
        return activity_of(self.record)


def assess(runner: Runner, trial: Trial, epochs: float | None = None) -> Assessment:
    """With several ranks, the assessment of the fullest."""
    if trial.world is None:
        alone = _assess_cards(runner, trial, epochs)
        return replace(alone, fit=ranks.with_nproc_hint(alone.fit))
    each = (_simulate_ranks if trial.gpu else _measure_ranks)(runner, trial, epochs)
    fits = {rank: one.fit for rank, one in each.items()}
    rank = ranks.fullest(fits)
    fit = ranks.for_world(trial.world, fits, rank, each[rank].record.findings)
    return replace(each[rank], fit=fit)


def _assess_cards(runner: Runner, trial: Trial, epochs: float | None) -> Assessment:
    each = {0: _assess_one(runner, replace(trial, card=0), epochs)}
    if not each[0].activity.cards:
        return each[0]
    for index in machine.cards_to_watch(each[0].activity):
        each[index] = _assess_one(runner, replace(trial, card=index), epochs)
    fits, seen = {n: one.fit for n, one in each.items()}, {n: a.activity for n, a in each.items()}
    index, fit = machine.for_cards(fits, seen)
    return replace(each[index], fit=fit)


def _simulate_ranks(runner: Runner, trial: Trial, epochs: float | None) -> dict[int, Assessment]:
    assert trial.world is not None
    each: dict[int, Assessment] = {}
    for rank in trial.world.ranks:
        first = each[0].record if each else None
        each[rank] = _assess_one(runner, ranks.as_rank(trial, rank, first), epochs)
    return each


def _measure_ranks(runner: Runner, trial: Trial, epochs: float | None) -> dict[int, Assessment]:
    each = {}
    for rank, record in ranks.run_real_ranks(runner, trial).items():
        fit = judge(trial, record, None, Length(epochs) if epochs else None)
        if doubting.may_be_our_fault(trial, record):
            fit = fit.warned(_SHORTENED)
        if fit.verdict in ("fits", "tight"):
            fit = with_measured_step(fit, activity_of(record), trial.target.kind == "job")
        each[rank] = Assessment(trial, machine.with_host(trial, fit, activity_of(record)), record)
    return each


def _assess_one(runner: Runner, trial: Trial, epochs: float | None) -> Assessment:
    length = Length(epochs) if epochs else None
    trial, record, doubts = doubting.run(runner, trial)
    uncapped = None
    reach = (
        trial.pace.to_reach(activity_of(record).paced_seconds) if is_oom(trial, record) else None
    )
    if trial.gpu is not None and trial.explain_oom and reach:
        roomy = replace(trial, capped=False, pace=reach)
        _, uncapped, _ = doubting.run(runner, roomy, "to learn how much it needs")
    fit = with_gaps(judge(trial, record, uncapped, length), doubts)
    fit = doubting.with_less_room(runner, trial, record, fit)
    fit = doubting.at_both_ends(runner, trial, record, fit)
    record = uncapped if uncapped and fit.needed_bytes else record
    fit = machine.with_host(trial, fit, activity_of(record))
    return Assessment(trial, fit, record, reach=reach)


def about(target: Target, records: Sequence[Record[Any]]) -> dict[str, Any]:
    """The fields that every result has."""
    environment = {
        "trainprobe": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    for record in records:
        environment |= getattr(record.findings, "versions", {})
    return {
        "target": command_line(target),
        "environment": environment,
        "protection": next((record.protection for record in records if record.protection), ""),
        "redirected": sorted({path for record in records for path in record.redirected}),
    }
