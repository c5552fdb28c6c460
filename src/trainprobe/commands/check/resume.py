"""The runs that it takes to test resuming."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainprobe.commands.check.resume_comparison import Interruption
from trainprobe.records.check_trials import Resume, StateHistory, Train
from trainprobe.records.checks import Check, Evidence
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.records.wording import count, listed
from trainprobe.runner.runner import Runner
from trainprobe.worker.protect import guard

_NOT_CHECKPOINTS = re.compile(r".*\.(ya?ml|json|toml|txt|py|cfg|ini|csv)|[-+\d.e]+", re.IGNORECASE)
_HOW = (
    "To test the script's own resume code, pass its arguments, as in --resume-args \"--resume "
    'last.pt".'
)


def check_resume(
    runner: Runner,
    trial: Trial[Train],
    words: list[str] | None,
    result: Evidence,
    records: list[Record[Any]],
) -> Check:
    """Adds its evidence to `result`, and the straight run to `records`."""
    if words is None and trial.target.kind != "job":
        return Check("resume", "skip", _HOW)
    runs = _Runs(runner, trial, words or [], result)
    records.append(runs.run())
    straight: StateHistory = records[-1].findings or StateHistory()
    if records[-1].ending not in ("finished", "stopped"):
        return runs.crashed(
            "The uninterrupted run failed.", records[-1], trial.target.kind == "job"
        )
    usable = [at for at in straight.saves if at in straight.snapshots]
    if not usable:
        return Check("resume", "skip", _why_no_checkpoint(straight, runs.checkpoints))
    # Some faults hide in the first epoch, so the last checkpoint that has a future is tried too.
    later = [at for at in usable[1:] if at + 1 in straight.snapshots][-1:]
    checks = []
    for at in (usable[0], *later):
        checks.append(runs.interrupt(at, straight, records[-1].ending == "finished"))
        if checks[-1].status != "pass":
            return checks[-1]
    return Check("resume", "pass", " ".join(check.detail for check in checks))


class _Runs:
    def __init__(
        self, runner: Runner, trial: Trial[Train], words: list[str], result: Evidence
    ) -> None:
        self.checkpoints = _paths(words)
        self._runner = runner
        self._trial = trial.doing(Resume(trial.task.seed, trial.task.steps))
        self._words = words
        self._result = result
        self._repeat: StateHistory | None = None

    def run(self, scratch: Path | None = None, **changes: Any) -> Record[StateHistory]:
        trial, target = self._trial, self._trial.target
        settings = replace(trial.task, checkpoints=self.checkpoints, **changes)
        if settings.role == "resumed" and target.kind != "job":
            # A real new process would not draw the same numbers, unless the program sees to it.
            settings = replace(settings, seed=settings.seed + 1)
            target = replace(target, args=(*target.args, *self._words))
        trial = replace(trial, target=target, task=settings)
        record = self._runner.run(
            trial, why=f"to test resuming, the {settings.role} run", scratch=scratch
        )
        is_late = record.ending == "timeout" or (record.findings and record.findings.is_cut_short)
        self._result.timed_out += ["resume"] if is_late else []
        return record

    def interrupt(self, at: int, straight: StateHistory, ended: bool) -> Check:
        scratch, last = self._runner.new_scratch(), max(straight.snapshots)
        try:
            stopped = self.run(scratch, role="interrupted", stop_at=at)
            before = stopped.findings or StateHistory()
            if at not in before.saves or stopped.ending != "stopped":
                detail = f"A second run did not save after step {at}, as the first had."
                return Check("resume", "skip", f"{detail} Save at fixed steps or epochs.")
            resumed = self.run(scratch, role="resumed", stop_at=last - at + ended)
        finally:
            guard.remove(scratch)
        if resumed.ending not in ("finished", "stopped"):
            # argparse ends with status 2: the arguments are at fault, not the resume code.
            is_fault = resumed.ending == "raised" or (
                resumed.ending == "exited" and resumed.status != 2
            )
            return self.crashed(f"Resuming after step {at} failed.", resumed, is_fault)
        timelines = straight, before, resumed.findings or StateHistory()
        test = Interruption(at, *timelines, ended, resumed.ending == "finished", self._repeat)
        if self._repeat is None and test.needs_repeat():
            test.repeat = self._repeat = self.run(stop_at=last).findings
        check, evidence = test.judge()
        self._result.resumes.append(evidence)
        return check

    def crashed(self, what: str, record: Record[StateHistory], is_fault: bool) -> Check:
        self._result.traceback, self._result.output = (
            self._trial.traceback_of(record),
            record.output,
        )
        is_fault = is_fault and not record.is_our_bug and record.ending != "timeout"
        return Check("resume", "fail" if is_fault else "skip", f"{what} {record.detail}")


def _paths(words: list[str]) -> tuple[str, ...]:
    """The words that look like the path of a checkpoint."""
    values = (word.rpartition("=")[2] for word in words if "=" in word or word[:1] != "-")
    pathlike = (value for value in values if re.search(r"[./\\]", value))
    return tuple(value for value in pathlike if not _NOT_CHECKPOINTS.fullmatch(value))


def _why_no_checkpoint(straight: StateHistory, paths: tuple[str, ...]) -> str:
    if straight.saves:
        return (
            "The program saved only after its last step, which leaves nothing to compare. "
            "Give it another epoch, or make it save sooner."
        )
    steps = count(straight.steps, "optimizer step")
    if paths and straight.written:
        return (
            f"In {steps} the program did not write {listed(paths)}, only "
            f"{listed(straight.written)}. Name one of those in --resume-args."
        )
    return f"The program saved no checkpoint in {steps}. Make it save sooner, or raise --timeout."
