"""Whether a size reached the program: the data or the time may run out, or it may go unused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from trainprobe.commands.verdict.peak import find_peak, phase_table
from trainprobe.records.activity import Activity

LARGEST = 1 << 24  # where a search without any other limit ends
_CLEAR_SECONDS = 3.0
_SURE = 32  # times the size; programs that pad or round stay level over shorter stretches


@dataclass(frozen=True)
class Ceiling:
    """The size above which the program does nothing new."""

    size: int
    cause: Literal["dataset", "plateau", "no-effect"]


def ceiling(runs: Mapping[int, Activity], last: int, accumulating: bool = False) -> Ceiling | None:
    """From the runs that completed, by size. `last` is the largest size allowed."""
    if not runs:
        return None
    sizes = sorted(runs)
    if samples := data_size(runs[sizes[-1]], sizes[-1]):
        samples = -(-samples // runs[sizes[-1]].replicas)  # each rank's share
        return Ceiling(min(_short_batch(runs) or samples, samples), "dataset")
    if found := _short_batch(runs):
        return Ceiling(found, "plateau")
    top = sizes[-1]
    for size in sizes:
        far = top >= size * _SURE or (top == last and top >= size * 2)
        if far and _is_level(runs[size], runs[top], top >= LARGEST // 2, accumulating):
            return Ceiling(size, "no-effect" if size == sizes[0] else "plateau")
    return None


def foreseen_seconds(runs: Mapping[int, Activity], size: int) -> float:
    """What a larger size would add to a trial, once smaller ones have clearly added to theirs."""
    if not runs or size < (top := max(runs)):
        return 0.0
    least = min(run.paced_seconds for run in runs.values())
    added = runs[top].paced_seconds - least
    return added * size / top if added > max(_CLEAR_SECONDS, least) else 0.0


def data_size(activity: Activity, size: int) -> int | None:
    """How many samples there are, if `size` is the size of their batches."""
    loaders = [loop for loop in activity.loops if loop.batch_size == size and loop.samples]
    if counts := [loop.samples or 0 for loop in [x for x in loaders if x.trains] or loaders]:
        return max(counts)
    return activity.samples if activity.batch_size == size else None


def never_trained(activity: Activity) -> bool:
    """As when drop_last discards a lone short batch, and only validation is left to run."""
    return bool(activity.optimizers and not activity.updates)


def fell_back(activity: Activity, size: int) -> bool:
    """Whether the program caught an OOM, and so skipped the batch or made it smaller."""
    caught = any(failure.phase != "setup" for failure in activity.failures)
    # A real device also counts the workspaces that cuDNN asked for and then did without.
    return caught and (bool(activity.allocations) or (activity.batch_size or size) < size)


def _short_batch(runs: Mapping[int, Activity]) -> int | None:
    """The most that the model was given, once its input has followed the size and then lagged."""
    followed = [size for size, run in runs.items() if run.batch_size == size]
    given = ((size, run.batch_size or size) for size, run in runs.items())
    lagged = [seen for size, seen in given if followed and min(followed) < seen <= size / 1.25]
    return max(*lagged, *followed) if lagged else None


def _is_level(small: Activity, large: Activity, roughly: bool, accumulating: bool) -> bool:
    if small.batch_size != large.batch_size:
        return False
    if roughly:  # shuffled data of varying lengths never gives the same peak twice
        return find_peak(large).allocated < 1.5 * find_peak(small).allocated
    if accumulating:  # which differs with the size, from the second pass on
        return _first_forward(small) == _first_forward(large)
    return phase_table(small) == phase_table(large)


def _first_forward(activity: Activity) -> int:
    passes = (span for span in activity.spans if span.phase == "forward")
    return next(passes, activity.spans[-1]).end.peak_allocated
