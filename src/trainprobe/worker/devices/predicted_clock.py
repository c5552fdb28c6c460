"""The clock of a simulated run: the host's own work as measured, and operators as predicted."""

import time

from trainprobe.gpu.device.backend import busy
from trainprobe.gpu.device.card import card
from trainprobe.records.loops import INPUT, OTHER, PREDICTED, SAVING
from trainprobe.worker.devices.clock import Clock

_CROSSING = 15e-6  # seconds from an operator's call to its kernel here, which `busy` does not see
_now = time.perf_counter  # the real one


class PredictedClock(Clock):
    """Host work counts only where it keeps the device waiting, as it would on CUDA."""

    def __init__(self) -> None:
        super().__init__(lambda: None)
        self._progress = card.clock
        self._is_aside = False  # the time model has the Python inside models already
        self._mark, self._calls = _outside_kernels(), card.calls()
        self._counted = 0.0  # of the progress
        card.on_wait, card.on_event = self._waited, self.tick

    def now(self) -> float:
        """As the host would see it."""
        self.tick()
        return self._progress.host + sum(self.skipped)

    def host_seconds(self) -> float:
        return self._progress.host

    def tick(self) -> None:
        calls, is_running = card.taken + len(card.sequence), not (self.pauses or self._is_aside)
        if is_running:
            own = _outside_kernels() - self._mark - (calls - self._calls) * _CROSSING
            if own > 0:
                self.spend(own, self.host_slot)
        if calls != self._calls:
            self._progress.follow(card.sequence)
            self._count(PREDICTED + self.slot)
            self._calls = calls
        if is_running:
            self._mark = _outside_kernels()

    stop = tick

    @property
    def host_slot(self) -> int:
        if self.waits:
            return INPUT
        return SAVING if self.slot == SAVING else OTHER

    def resume(self) -> None:
        self._mark = _outside_kernels()

    def set_aside(self, is_device_work: bool) -> None:
        if is_device_work != self._is_aside:
            self.tick()
            self._is_aside, self._mark = is_device_work, _outside_kernels()

    def spend(self, seconds: float, slot: int) -> None:
        self._progress.host += seconds
        self._count(slot)

    def _count(self, slot: int) -> None:
        finish = self._progress.finish()
        self.times[slot] += finish - self._counted
        self._counted = finish

    def _waited(self) -> None:
        self.tick()
        self._progress.wait()


def _outside_kernels() -> float:
    return (busy.since or _now()) - busy.seconds
