"""The clock of a simulated run: the host's own work as measured, and operators as predicted."""

from trainprobe.gpu.device.card import card
from trainprobe.records.loops import INPUT, OTHER, PREDICTED, SAVING
from trainprobe.worker.devices.clock import Clock
from trainprobe.worker.devices.host_clock import HostClock

_CROSSING = 15e-6  # seconds from an operator's call to its kernel here, which `busy` does not see
# Seconds on either side of a model, a backward pass or an update that are not the program's: our
# hooks, and torch's own Python, which the time model has in its cost for each operator.
_AROUND = 150e-6
_MOST_SAVED = 1e-3  # of what is left of those, for the times that our hooks take longer
_READING = 1e-6  # so that the program never divides by no time at all
_host = HostClock()
_outside_kernels = _host.read


class PredictedClock(Clock):
    """Host work counts only where it keeps the device waiting, as it would on CUDA."""

    def __init__(self) -> None:
        super().__init__(lambda: None)
        _host.follow_this_thread()
        self._progress = card.clock
        self._is_aside = False  # the time model has the Python inside models already
        self._mark, self._calls = _outside_kernels(), card.calls()
        self._counted = 0.0  # of the progress
        self._excused = 0.0  # of the host's next seconds
        card.on_wait, card.on_event = self._waited, self.tick

    def now(self) -> float:
        """As the host would see it."""
        self.tick()
        self.spend(_READING, self.host_slot)
        return self._progress.host + sum(self.skipped)

    def host_seconds(self) -> float:
        return self._progress.host

    def tick(self) -> None:
        calls, is_running = card.taken + len(card.sequence), not (self.pauses or self._is_aside)
        if is_running:
            own = _outside_kernels() - self._mark - (calls - self._calls) * _CROSSING
            excused = 0.0 if self.waits else min(max(own, 0.0), self._excused)
            self._excused -= excused
            if own > excused:
                self.spend(own - excused, self.host_slot)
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
            self._excused = min(self._excused + _AROUND, _MOST_SAVED)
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
