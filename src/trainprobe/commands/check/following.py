"""Takes a program to its end, and tells its own crash from one that a shortcut of ours caused."""

import math
import re
from dataclasses import dataclass, replace

from trainprobe.commands.check import devices
from trainprobe.records.check_trials import Follow, Followed, Train, Trained
from trainprobe.records.record import Record
from trainprobe.records.site import Site
from trainprobe.records.trial import Pace, Trial
from trainprobe.runner.runner import Runner

_EFFORT = {True: 0.4, False: 0.6}  # of `fit`'s time, by whether there is a loader to read too
_SLOW_STEP = 0.04  # seconds on the CPU, from which a virtual GPU is worth its start
_ABOUT_DATA = ("data", "data_faults", "data_warnings", "unread", "untried")
_LONGER_SECONDS = 45.0  # for a schedule that seems to be going wrong
_EXACT_SECONDS = 30.0
_CPU_IS_FASTER = 20  # times, at best, than a virtual GPU that computes values


@dataclass
class Ending:
    record: Record[Followed]
    is_crash: bool = False  # for certain, and the program's own
    doubt: str = ""  # about a crash that may not be
    data_fault: str = ""  # a crash that only an unusual batch brought about

    @property
    def found(self) -> Followed:
        return self.record.findings or Followed()

    @property
    def is_late(self) -> bool:
        record = self.record
        return record.ending == "timeout" or (
            record.ending == "stopped" and "time" in record.detail
        )


def follow(runner: Runner, first: Trial[Train], trained: Trained, to_the_end: bool) -> Ending:
    task = Follow(first.task.seed, "data" in first.task.checks, real_rates=tuple(trained.rates))
    pace = Pace() if first.options.thorough else Pace(_EFFORT[trained.has_loader])
    trial = replace(first.doing(task), values="fast", pace=pace if to_the_end else pace.quick())
    step = next((probe.step_seconds or probe.warmup_seconds for probe in trained.result.probes), 0)
    is_slow = to_the_end and trial.device == "cpu" and (step or 0) > _SLOW_STEP
    if is_slow and (trained.picks_device or devices.asks_for_an_accelerator(trial.target)):
        trial, ending = _on_a_virtual_gpu(runner, trial)
    else:
        ending = Ending(runner.run(trial, why="to take it to its end"))
    if ending.found.activity.is_surprised:
        trial = _careful(trial, ending.found)
        ending = Ending(runner.run(trial, why="to take it to its end with fewer calls skipped"))
    if not to_the_end:
        return ending
    effort = 1.2 * trial.pace.effort * ending.found.too_short_by
    if "learning" in first.task.checks and 0 < effort * trial.pace.seconds <= _LONGER_SECONDS:
        task = replace(task, reads_data=False, seconds=2 * _LONGER_SECONDS)
        longer = replace(trial, task=task, pace=replace(trial.pace, effort=effort))
        ending = _rerun(runner, longer, ending, "to follow its schedule further")
    ending = _doubted(runner, trial, ending, trained.result.updates)
    return _settled(runner, trial, ending, step or 0) if ending.doubt else ending


def _on_a_virtual_gpu(runner: Runner, trial: Trial[Follow]) -> tuple[Trial[Follow], Ending]:
    """A crash there counts only if the CPU, where the first run got through, has it too."""
    moved = devices.virtual(trial, "cuda").doing(trial.task)
    ending = Ending(runner.run(moved, why="to take it to its end on a virtual GPU"))
    if ending.record.ending in ("finished", "stopped") and ending.found.activity.updates:
        return moved, ending
    return trial, Ending(runner.run(trial, why="to take it to its end"))


def _doubted(runner: Runner, trial: Trial[Follow], ending: Ending, passed: int) -> Ending:
    """`passed` is how many updates the program has made with real values."""
    record, found = ending.record, ending.found
    crash, activity = found.crash, found.activity
    if crash is None or record.is_our_bug or record.ending not in ("raised", "exited"):
        return ending
    if crash.is_certain or not (activity.shortened or trial.gpu or crash.fed):
        return replace(ending, is_crash=True)
    otherwise = _otherwise(trial, found)
    again = _rerun(runner, otherwise, ending, "to see whether it fails another way")
    other = again.found.crash
    if other is None or other[:2] != crash[:2]:
        if crash.fed and crash.kind != "test":
            fault = f"{record.detail.rstrip('.')}, when given the batch with {crash.fed}."
            return replace(ending, is_crash=True, data_fault=f"{fault} Mend or drop that sample.")
        if other is not None:
            return replace(again, doubt=_perhaps(again.record))
        # Without our push, a counter may not have got as far as the line that failed.
        is_unreached = not otherwise.pace.advances and _unrun(again.found) - _unrun(found)
        return replace(ending, doubt=_perhaps(record)) if is_unreached else again
    is_disproved = activity.position.step < passed and not activity.shortened
    if is_disproved or all(_rests_on_a_shortcut(each) for each in (found, again.found)):
        return replace(ending, doubt=_perhaps(record))
    return replace(ending, is_crash=True)


def _settled(runner: Runner, trial: Trial[Follow], ending: Ending, step: float) -> Ending:
    """A small program can simply be run, with every step and every value."""
    crash, steps = ending.found.crash, ending.found.activity.position.step
    task = replace(trial.task, reads_data=False, seconds=_EXACT_SECONDS)
    exact = replace(trial, task=task, values="real", pace=Pace(math.inf))
    if trial.gpu and steps * step > _EXACT_SECONDS:
        exact, step = replace(exact, gpu=None, device="cpu"), step / _CPU_IS_FASTER
    if crash is None or (steps * step > _EXACT_SECONDS and not trial.options.thorough):
        return ending
    run = _rerun(runner, exact, ending, "to see whether it fails with no shortcut")
    if run.found.crash and run.found.crash.place == crash.place and not run.record.is_our_bug:
        return replace(run, is_crash=True)
    return run if run.record.ending == "finished" else ending


def _rerun(runner: Runner, trial: Trial[Follow], first: Ending, why: str) -> Ending:
    """The data is not read again."""
    again = Ending(runner.run(trial, why=why))
    kept = {name: getattr(first.found, name) for name in _ABOUT_DATA}
    again.record.findings = replace(again.found, **kept)
    return again


def _otherwise(trial: Trial[Follow], found: Followed) -> Trial[Follow]:
    """Without our batches, and with other shortcuts."""
    assert found.crash is not None
    trial = replace(trial, task=replace(trial.task, reads_data=False))
    if not found.activity.shortened:
        return _careful(trial, found)
    # Whole evaluations take long, and matter only to an error that may be about their size.
    patient = found.crash.kind != "other" or bool(re.search(r"\d\d", found.crash.message))
    # A counter that was taken along no longer agrees with the lists that thinning left short.
    may_disagree = found.activity.has_advanced and found.crash.kind in ("test", "count")
    advances = not may_disagree or bool(found.crash.fed)
    pace = replace(trial.pace, effort=trial.pace.effort / 4, patient=patient, advances=advances)
    return replace(trial, pace=pace)


def _unrun(found: Followed) -> set[Site]:
    return {branch.site for branch in found.activity.branches}


def _careful(trial: Trial[Follow], found: Followed) -> Trial[Follow]:
    return replace(trial, pace=trial.pace.careful(found.activity.updates))


def _rests_on_a_shortcut(found: Followed) -> bool:
    """Whether thinning or made-up values would cause the same error in any run."""
    assert found.crash is not None
    activity, kind = found.activity, found.crash.kind
    if kind == "other" or not (activity.shortened or activity.has_read_guesses):
        return False
    return kind != "absence" or bool(activity.branches)  # a line that never ran may have made it


def _perhaps(record: Record[Followed]) -> str:
    return (
        f"{record.detail.rstrip('.')}. That may be because steps were left out, or because scores "
        "were made up, so it is not counted. --thorough runs every step, and with --device cpu "
        "every value is real."
    )
