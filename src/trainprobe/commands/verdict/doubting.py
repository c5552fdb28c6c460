"""Further trials that show whether an outcome is the program's, or comes from what was left out."""

from dataclasses import replace

from trainprobe.commands.verdict import error
from trainprobe.commands.verdict.coverage import guessed_places
from trainprobe.commands.verdict.judge import is_oom, judge
from trainprobe.commands.verdict.room import least_room
from trainprobe.commands.verdict.ruling import relieved, with_gaps
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record, activity_of
from trainprobe.records.results import Fit
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner
from trainprobe.units import format_size

_MUCH_CACHE = 0.25  # of the card


def run(
    runner: Runner, trial: Trial, why: str = "for a verdict"
) -> tuple[Trial, Record, list[str]]:
    """The trial that counts, its record, and the doubts that remain."""
    record = runner.run(trial, why=why)
    activity = activity_of(record)
    if not (activity.is_surprised or may_be_our_fault(trial, record)):
        return trial, record, []
    if any(loop.cut and not loop.trains for loop in activity.loops):
        patient = replace(trial, pace=replace(trial.pace, patient=True))
        again = runner.run(patient, why="to see whether it fails with whole evaluations")
        if not may_be_our_fault(patient, again):
            return patient, again, []
        trial, record, activity = patient, again, activity_of(again)
    if activity.has_advanced:
        plain = replace(trial, pace=replace(trial.pace, advances=False))
        again = runner.run(plain, why="to see whether it fails with its counters left alone")
        if not may_be_our_fault(plain, again):
            return plain, again, []
    if activity.replayed and not activity.shortened:
        careful = replace(trial, pace=trial.pace.careful(activity.updates))
        again = runner.run(careful, why="to see whether it fails with no call skipped")
        is_same = again.ending == record.ending and not activity_of(again).is_surprised
        if is_same and record.ending != "stopped":
            return trial, record if activity_of(again).shortened else again, []
        trial, record, activity = careful, again, activity_of(again)
    if activity.shortened and not activity.is_in_short_batch and may_be_our_fault(trial, record):
        doubt = f"it then failed, perhaps because of the thinning ({record.detail.rstrip('.')})"
        return trial, replace(record, ending="stopped", detail="it failed"), [doubt]
    return trial, record, []


def may_be_our_fault(trial: Trial, record: Record) -> bool:
    failed = record.ending in ("raised", "exited") and not is_oom(trial, record)
    if not failed or record.is_our_bug or place_of_failure(record) in trial.own_failures:
        return False
    activity = activity_of(record)
    return bool(activity.shortened or activity.replayed)


def place_of_failure(record: Record) -> str:
    """Its traceback's frames, without the message, which may hold a size."""
    lines = record.traceback.splitlines()
    return "\n".join(line for line in lines if line.lstrip().startswith("File "))


def with_less_room(runner: Runner, trial: Trial, record: Record, fit: Fit) -> Fit:
    """Cached blocks may fill a card, and need not make the run tight."""
    activity, allocated = activity_of(record), fit.peak_allocated_bytes or 0
    if fit.verdict != "tight" or not (trial.gpu and trial.capped) or activity.cards:
        return fit
    less = activity.capacity - error.safe_margin(activity, fit)
    if less <= allocated:
        return fit
    least = least_room(fit, activity)
    if (
        least is None
        and (fit.peak_reserved_bytes or 0) - allocated > _MUCH_CACHE * activity.capacity
    ):
        least = less if _runs_in(less, runner, trial, record, fit) else None
    if least is None or least > less:
        return fit
    text = (
        "The peak includes cached blocks, which the allocator gives back when it must. "
        f"The program also runs with only {format_size(least)}."
    )
    return relieved(fit, Notice("capacity", text))


def _runs_in(memory: int, runner: Runner, trial: Trial, record: Record, fit: Fit) -> bool:
    smaller = replace(trial, memory_bytes=memory)
    again = runner.run(smaller, why="to see whether its cached memory gives way")
    other, caught = judge(smaller, again), len(activity_of(again).failures)
    has_run = other.verdict in ("fits", "tight") and (other.complete or not fit.complete)
    return has_run and caught <= len(activity_of(record).failures)


def at_both_ends(runner: Runner, trial: Trial, record: Record, fit: Fit) -> Fit:
    """Where a guess decided a size, try the end that could overturn the verdict."""
    places = guessed_places(activity_of(record), "shape")
    if not places or fit.verdict == "unknown":
        return fit
    doubt = f"guessed values decide some sizes ({places})"
    if trial.pace.effort < 1:
        return with_gaps(fit, [doubt])
    is_no = fit.verdict == "oom"
    pace = replace(trial.pace.quick(), guess="fewest" if is_no else "most")
    other = replace(trial, pace=pace)
    end = judge(other, runner.run(other, why=f"with the {pace.guess} that a guess could select"))
    size = f" ({format_size(end.peak_device_bytes)})" if end.peak_device_bytes else ""
    at_end = f"with the {pace.guess} that they could select, the verdict is {end.verdict}{size}"
    if end.verdict == fit.verdict or (fit.verdict, end.verdict) == ("tight", "fits"):
        return fit.assuming(Notice("guess", f"Even {at_end}."))
    return with_gaps(fit, [f"{doubt}; {at_end}"])
