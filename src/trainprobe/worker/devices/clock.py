"""The program's own time, by what it is spent on. Watching the program is left out."""

import time
from collections.abc import Callable
from contextlib import ContextDecorator

from trainprobe.records.loops import INPUT, OTHER, Times, no_times, plus


class Clock:
    """On a real device, this is the wall clock."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.times = no_times()
        self.slot = OTHER  # what the time is being spent on
        self.skipped = no_times()  # the part of `times` that stands for skipped iterations
        self.pauses = self.waits = 0
        self._synchronize = synchronize
        self._mark = time.perf_counter()
        self._pause, self._wait = _Pause(self), _Wait(self)

    def paused(self) -> "_Pause":
        return self._pause

    def waiting(self) -> "_Wait":
        """For a data loader."""
        return self._wait

    def tick(self) -> None:
        """Bring `times` up to date."""
        now = time.perf_counter()
        if not self.pauses:
            self.times[INPUT if self.waits else self.slot] += now - self._mark
        self._mark = now

    def host_seconds(self) -> float:
        """How far the host had got at the last tick."""
        return sum(self.times)

    def stop(self) -> None:
        self._synchronize()  # or queued kernels would run off the clock
        self.tick()

    def resume(self) -> None:
        self._mark = time.perf_counter()

    def set_aside(self, is_device_work: bool) -> None:
        """A model, a backward pass or an optimizer begins or ends."""

    def spend(self, seconds: float, slot: int) -> None:
        """Count time that the host would have taken, and did not."""
        self.times[slot] += seconds

    def move(self, seconds: float, source: int, target: int) -> None:
        """Time turns out to have been spent on something else. It stays a wait for `waited`."""
        for times in (self.times, self.skipped):
            times[source] -= seconds
            times[target] += seconds

    def skip(self, times: Times) -> None:
        self.times, self.skipped = plus(self.times, times), plus(self.skipped, times)


class _Pause(ContextDecorator):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __enter__(self) -> None:
        if not self._clock.pauses:
            self._clock.stop()
        self._clock.pauses += 1

    def __exit__(self, *error: object) -> None:
        self._clock.pauses -= 1
        if not self._clock.pauses:
            self._clock.resume()


class _Wait(ContextDecorator):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __enter__(self) -> None:
        self._clock.tick()
        self._clock.waits += 1

    def __exit__(self, *error: object) -> None:
        self._clock.tick()
        self._clock.waits -= 1
