"""How many samples does a preparation stage make, and in how long?"""

from trainprobe.commands.plan.options import StageOption
from trainprobe.commands.plan.stage_times import failures, plan_stage
from trainprobe.errors import UsageError
from trainprobe.records.plan import Stage
from trainprobe.records.record import Record
from trainprobe.records.stage import StageRun, TimeStage
from trainprobe.records.trial import Target, Trial
from trainprobe.runner.runner import Runner


def time_stage(
    runner: Runner, wish: StageOption, like: Trial, seconds: float
) -> tuple[Stage, Record[StageRun]]:
    """Call it for about `seconds`, on the real device or else on the CPU. Raises UsageError."""
    trial = Trial(
        Target("job", wish.name),
        device=like.device or "cpu",
        timeout=like.timeout,
        options=like.options,
        task=TimeStage(min(seconds, like.timeout / 10)),
    )
    record = runner.run(trial, why="to time a stage")
    run = record.findings
    if run is None:
        raise UsageError(
            f"--stage {wish.name} could not be timed. {record.detail} "
            "Pass a function that makes one sample and returns."
        )
    if all(call.failure for call in run.calls):
        cause, count = next(iter(failures(run.calls).items()))
        raise UsageError(
            f"--stage {wish.name} never succeeded: {count:,} of {len(run.calls):,} calls {cause}. "
            "Pass a function that makes one sample, or keep its time back with --reserve."
        )
    return plan_stage(wish.name, run, wish.budget, wish.samples), record
