"""The arithmetic of a time budget. What fits is always judged by the slow end."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.commands.speed.seconds import Parts

VALIDATION_HOST = "validation on the host"  # a part that is shown within validation
_MOST = 10**12  # epochs or batches


class Work(NamedTuple):
    samples: int
    epochs: int


class Written(NamedTuple):
    """The run as the program is written."""

    time: Parts
    batches: int
    is_summed: bool = False  # along the run, rather than multiplied out


@dataclass(frozen=True)
class Schedule:
    """What a run takes, at one batch size on one device."""

    once: Parts
    batch: Parts
    epoch: Parts  # besides its batches
    batch_size: int
    samples: int | None = None  # in the program's own epoch
    batches: int | None = None
    rounds: int = 1  # folds or seeds, each of which trains for all the epochs
    written: Written | None = None  # None if nothing says where it ends
    notes: list[str] = field(default_factory=list)  # what could not be counted

    def batches_for(self, samples: int) -> int:
        if samples == self.samples and self.batches:  # the loader knows if it drops the last
            return self.batches
        return -(-samples // self.batch_size)

    def time(self, work: Work) -> Parts:
        epoch = self.batch * self.batches_for(work.samples) + self.epoch
        return self.once + epoch * (work.epochs * self.rounds)


def most_work(
    schedule: Schedule,
    seconds: float,
    samples: int | None,
    epochs: int | None,
    has_room: Callable[[Work], bool] = lambda work: True,
) -> Work | None:
    """The most of whichever is not given, or None if nothing fits. `has_room` is about memory."""

    def work(count: int) -> Work:
        if samples is None:
            return Work(count * schedule.batch_size, epochs or 1)
        return Work(samples, epochs or count)

    limit = 1 if samples and epochs else _MOST
    in_time = _largest(lambda count: schedule.time(work(count)).total.high <= seconds, limit)
    count = _largest(lambda count: has_room(work(count)), in_time)
    return work(count) if count else None


def least_work(schedule: Schedule, samples: int | None, epochs: int | None) -> Work:
    return Work(samples or schedule.batch_size, epochs or 1)


def round_up(seconds: float) -> float:
    """To a duration that prints exactly, so that it can be typed back as a budget."""
    step = 1 if seconds <= 3540 else 60 if seconds <= 82800 else 3600
    return float(math.ceil(seconds / step) * step)


def _largest(holds: Callable[[int], bool], limit: int) -> int:
    """The largest count up to `limit` that holds, or 0. All below one that holds do too."""
    if limit and holds(limit):
        return limit
    good, bad = 0, limit
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
