"""One verdict: the trials that it takes, from the first run to "how much would it need"."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainprobe.commands.speed.stopwatch import with_measured_step
from trainprobe.commands.verdict import ranks
from trainprobe.commands.verdict.coverage import untaken_branches
from trainprobe.commands.verdict.judge import is_oom, judge
from trainprobe.commands.verdict.peak import find_peak
from trainprobe.records.activity import Activity
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record, activity_of
from trainprobe.records.results import Fit
from trainprobe.records.trial import Target, Trial
from trainprobe.records.wording import listed
from trainprobe.runner.runner import Runner
from trainprobe.runner.targets import command_line
from trainprobe.version import __version__

# Errors that a program raises when it has seen fewer batches than it expected.
_ABOUT_LENGTH = re.compile(
    r"inconsistent|length|size|shape|broadcast|out of (range|bounds)|StopIteration|"
    r"IndexError|KeyError|AssertionError|FileNotFoundError",
    re.IGNORECASE,
)
_WHOLE = ("finished", "stopped")
_SHORTENED = Notice("coverage", "Its loops had been shortened before it failed.")


@dataclass(frozen=True)
class Assessment:
    trial: Trial
    fit: Fit
    record: Record  # the one that the figures come from
    timed: Activity | None = None  # the run that the times come from, once there is one

    @property
    def activity(self) -> Activity:
        return activity_of(self.record)


def assess(runner: Runner, trial: Trial, epochs: float | None = None) -> Assessment:
    """With several ranks, the assessment of the fullest."""
    if trial.world is None:
        alone = _assess_one(runner, trial, epochs)
        return replace(alone, fit=ranks.with_nproc_hint(alone.fit))
    each = (_simulate_ranks if trial.gpu else _measure_ranks)(runner, trial, epochs)
    fits = {rank: one.fit for rank, one in each.items()}
    rank = ranks.fullest(fits)
    fit = ranks.for_world(trial.world, fits, rank, each[rank].record.findings)
    return replace(each[rank], fit=fit)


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
        fit = judge(trial, record, None, epochs)
        if _may_be_our_fault(trial, record):
            fit = fit.warned(_SHORTENED)
        if fit.verdict in ("fits", "tight"):
            fit = with_measured_step(fit, activity_of(record), trial.target.kind == "job")
        each[rank] = Assessment(trial, fit, record)
    return each


def _assess_one(runner: Runner, trial: Trial, epochs: float | None) -> Assessment:
    record = runner.run(trial, why="for a verdict")
    warnings: list[Notice] = []
    if _may_be_our_fault(trial, record):
        trial, record, warnings = _run_unshortened(runner, trial, record)
    trial, record = _try_branches(runner, trial, record)
    uncapped = None
    if trial.gpu is not None and trial.explain_oom and is_oom(trial, record):
        uncapped = runner.run(replace(trial, capped=False), why="to learn how much it needs")
    fit = judge(trial, record, uncapped, epochs).warned(*warnings)
    if trial.forced:
        text = (
            f"The code under `if` at {listed(trial.forced)} waits for a counter, so it was made to "
            "run early. The figures assume that the real run gets to it."
        )
        fit = fit.assuming(Notice("coverage", text))
    return Assessment(trial, fit, uncapped if uncapped and fit.needed_bytes else record)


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


def _try_branches(runner: Runner, trial: Trial, record: Record) -> tuple[Trial, Record]:
    """Run again, taking the branches that waited for a counter. Keep the run that needs more."""
    if record.ending not in _WHOLE or is_oom(trial, record):
        return trial, record
    if not (places := untaken_branches(record, activity_of(record))):
        return trial, record
    forced = replace(trial, forced=tuple(places))
    other = runner.run(forced, why="to take the branches that wait for a counter")
    if is_oom(forced, other):
        return forced, other
    if other.ending not in _WHOLE:  # it could not run out of turn, and stays a warning
        return trial, record
    if find_peak(activity_of(other)).device > 1.01 * find_peak(activity_of(record)).device:
        return forced, other
    activity_of(record).branches |= {p: True for p in places if activity_of(other).branches.get(p)}
    return trial, record


def _may_be_our_fault(trial: Trial, record: Record) -> bool:
    failed = record.ending in ("raised", "exited") and not is_oom(trial, record)
    return failed and not record.is_our_bug and activity_of(record).shortened


def _run_unshortened(
    runner: Runner, trial: Trial, failed: Record
) -> tuple[Trial, Record, list[Notice]]:
    """Try again with whole evaluations, and then with nothing skipped while that is quick."""
    loops = activity_of(failed).loops
    if any(loop.kind == "loader" and loop.cut and not loop.trains for loop in loops):
        patient = replace(trial, patient=True)
        record = runner.run(patient, why="to see whether it fails with whole evaluations")
        if not _may_be_our_fault(patient, record):
            return patient, record, []
    whole = replace(trial, shorten=False)
    record = runner.run(whole, why="to see whether it fails with nothing skipped")
    if record.ending != "stopped":
        return whole, record, []
    if not _ABOUT_LENGTH.search(failed.detail):
        return trial, failed, [_SHORTENED]
    warning = (
        "With its loops shortened the program failed further on, probably because of that, so "
        f"the verdict covers only the start of an unshortened run. {failed.detail}"
    )
    return whole, record, [Notice("coverage", warning)]
