"""Will it fit?"""

import pickle
from collections.abc import Sequence
from dataclasses import replace

from trainprobe.commands.fit.advice import advise_all
from trainprobe.commands.fit.description import FitResult
from trainprobe.commands.fit.snapshot import snapshot
from trainprobe.commands.options.setup import Settings, TargetLike, Where, check_epochs, make_target
from trainprobe.commands.options.worlds import Counts
from trainprobe.commands.speed.timed import assess_timed
from trainprobe.commands.verdict.assess import Assessment, about
from trainprobe.commands.verdict.ranks import fewest_cards
from trainprobe.errors import UsageError
from trainprobe.records.changes import has_placeholder
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner


def fit(
    target: TargetLike,
    args: Sequence[object] = (),
    *,
    gpu: str | Sequence[str] | None = None,
    device: str | None = None,
    memory: str | int | None = None,
    set: Settings = (),
    values: str = "fast",
    weights: bool = True,
    epochs: float | None = None,
    advice: bool = True,
    cpus: int | None = None,
    nproc: Counts = None,
    nodes: int = 1,
    ranks: Counts = None,
    network: str | None = None,
    timeout: str | float = 600,
) -> FitResult:
    """Run the target on each simulated `gpu`, or on a real `device`, and say whether it fits."""
    where = Where(gpu, device, memory, values, weights, timeout, nproc, nodes, ranks, network)
    trials = where.trials(make_target(target, args, set))
    with Runner() as runner:
        assessments = assess_all(runner, trials, epochs, cpus)
        result = fit_result(assessments)
        if advice:
            result.results = advise_all(runner, assessments, epochs)
        return result


def assess_all(
    runner: Runner, trials: list[Trial], epochs: float | None, cpus: int | None = None
) -> list[Assessment]:
    check_epochs(epochs)
    if has_placeholder(trials[0].target):
        raise UsageError(
            "{batch} stands for a number that `trainprobe batch` searches for. "
            "Use that command, or write the number."
        )
    return [assess_timed(runner, trial, epochs, cpus) for trial in trials]


def fit_result(assessments: list[Assessment]) -> FitResult:
    shared = about(assessments[0].trial.target, [each.record for each in assessments])
    fits = [each.fit for each in assessments]
    return FitResult(results=fits, fewest_cards=fewest_cards(fits), **shared)


def with_stacks(trials: list[Trial]) -> list[Trial]:
    """The trial, ready for a snapshot."""
    if len(trials) != 1 or trials[0].gpu is None:
        raise UsageError("--snapshot holds one simulated run. Give --gpu with one card.")
    return [replace(trials[0], stacks=True)]


def pickled_snapshot(assessment: Assessment) -> bytes | None:
    """None if the worker was lost before it could say what it had seen."""
    activity = assessment.record.findings
    return None if activity is None else pickle.dumps(snapshot(activity))
