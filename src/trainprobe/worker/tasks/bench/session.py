"""What one worker's contests share: the device, the findings, and the handling of failures."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from trainprobe.errors import UsageError
from trainprobe.records.bench_trials import Bench, BenchFindings, Contest, ModeTimes
from trainprobe.records.modes import Mode
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.devices.select import open_device
from trainprobe.worker.launch.frames import first_line, format_traceback
from trainprobe.worker.tasks.bench import machine

T = TypeVar("T")

_USABLE_TIME = 0.8  # of --timeout, so that rounds stop before the supervisor stops them


class Session:
    def __init__(self, trial: Trial[Bench], channel: Channel) -> None:
        self.order = trial.task
        self.gpu = trial.gpu
        self.device = open_device(trial, track=False)
        self.kind = self.device.kind
        if self.kind == "cpu":
            machine.steady_heap()
        self.findings = BenchFindings(self.kind, machine.describe(self.kind, self.gpu is not None))
        self.record = Record(findings=self.findings)
        self.channel = channel
        self._deadline = time.monotonic() + trial.timeout * _USABLE_TIME

    def clock(self) -> float:
        self.device.synchronize()
        return time.perf_counter()

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def entry(self, contest: Contest, position: int, mode: Mode) -> ModeTimes:
        """A mode's timing, already closed if the mode cannot run here."""
        if reason := machine.lacks(mode, self.kind):
            return ModeTimes(mode, "unsupported", reason)
        if fatal := self.order.fatal.get((contest.case, contest.batch_size, position)):
            return ModeTimes(mode, *fatal)
        if machine.emulates(mode, self.kind):
            return ModeTimes(mode, note=f"This device only emulates {mode.narrow}.", emulated=True)
        return ModeTimes(mode)

    def blame(self, contest: Contest, position: int | None) -> None:
        """Tell the supervisor whose fault it is if this process dies."""
        place = None if position is None else (contest.case, contest.batch_size, position)
        self.findings.running = place
        self.channel.partial(self.record)

    def attempt(self, timing: ModeTimes, work: Callable[[], T]) -> T | None:
        """The work's result. If it fails, the timing says so."""
        try:
            return work()
        except UsageError:
            raise
        except Exception as error:
            self._fail(timing, error)
        self.release()
        return None

    def release(self) -> None:
        """Hand back memory. Raises if an error has spoiled the device for this process."""
        gc.collect()
        self.device.synchronize()
        self.empty_cache()

    def empty_cache(self) -> None:
        if self.kind != "cpu":
            getattr(torch, self.kind).empty_cache()

    def _fail(self, timing: ModeTimes, error: Exception) -> None:
        timing.seconds, timing.predicted, timing.peak_bytes = [], None, None
        if self.device.is_oom(error):
            timing.status, timing.note = "oom", "It ran out of memory."
        elif objection := self.device.objection(error):
            timing.status, timing.note = "failed", objection
        else:
            timing.status, timing.note = "failed", f"It raised {summary(error)}"
            self.record.traceback = self.record.traceback or format_traceback(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)[:300]}"
