"""Trials with gradient accumulation, which keeps gradients alive through a forward pass."""

from dataclasses import replace

from trainprobe.commands.options.placeholder import with_flag
from trainprobe.records.notices import Notice
from trainprobe.records.trial import Trial
from trainprobe.worker.jobs.flags import parse_flags

ASSUMPTION = Notice(
    "batch", "Accumulation was run over two batches, since further ones only repeat the second."
)


def accumulating(trial: Trial, steps: int) -> Trial:
    """The trial with the memory that accumulating over `steps` batches takes."""
    target = trial.target
    if target.kind != "job":
        return replace(trial, changes=(*trial.changes, "accumulate")) if steps > 1 else trial
    flags = parse_flags(target.args, target.name)
    if steps == 1 or flags.inference or flags.accumulate > 1:
        return trial
    return replace(trial, target=with_flag(target, "--accumulate", 2))
