"""Will it fit?"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainprobe.commands.fit.advice import advise_all
from trainprobe.commands.fit.description import FitResult, describe_fit, describe_remedies, headline
from trainprobe.commands.fit.snapshot import snapshot
from trainprobe.commands.options.entry import Caller, entry
from trainprobe.commands.options.setup import TargetLike, Where, check_epochs, make_target
from trainprobe.commands.speed.timed import assess_each
from trainprobe.commands.verdict.assess import Assessment, about
from trainprobe.commands.verdict.ranks import fewest_cards
from trainprobe.errors import UsageError
from trainprobe.records.changes import has_placeholder
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner


@entry()
def fit(
    caller: Caller,
    where: Where,
    target: TargetLike,
    args: Sequence[object] = (),
    *,
    epochs: float | None = None,
    advice: bool = True,
    cpus: int | None = None,
) -> FitResult:
    """Run the target on each simulated `gpu`, or on a real `device`, and say whether it fits."""
    trials = where.trials(make_target(target, args, where.set))
    if caller.wants("--snapshot"):
        if len(trials) != 1 or trials[0].gpu is None:
            raise UsageError("--snapshot holds one simulated run. Give --gpu with one card.")
        trials = [replace(trials[0], stacks=True)]
    with caller.runner() as runner:
        assessments = []
        for each in assess_all(runner, trials, epochs, cpus):
            assessments.append(each)
            caller.show([headline(each.fit, is_alone=len(trials) == 1)])
        fits, records = [each.fit for each in assessments], [each.record for each in assessments]
        shared = about(trials[0].target, records)
        result = FitResult(
            results=fits, fewest_cards=fewest_cards(fits), strict=where.strict, **shared
        )
        caller.show(describe_fit(result))  # the remedies take longer
        if advice:
            result = replace(result, results=advise_all(runner, assessments, epochs))
    caller.show(describe_remedies(result))
    if caller.wants("--snapshot") and records[0].findings is not None:
        caller.write("--snapshot", pickle.dumps(snapshot(records[0].findings)))
    return result


def assess_all(
    runner: Runner, trials: list[Trial], epochs: float | None, cpus: int | None = None
) -> Iterator[Assessment]:
    check_epochs(epochs)
    if has_placeholder(trials[0].target):
        raise UsageError(
            "{batch} stands for a number that `trainprobe batch` searches for. "
            "Use that command, or write the number."
        )
    return assess_each(runner, trials, epochs, cpus)
