"""The program's own time: the wall clock, less what trainprobe spends on watching it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.waited = 0.0  # the part of it spent waiting for data loaders
        self._synchronize = synchronize
        self._origin = time.perf_counter()
        self._stopped: float | None = None
        self._waiting = False

    def now(self) -> float:
        return (self._stopped or time.perf_counter()) - self._origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._stopped is not None:
            yield
            return
        self._synchronize()  # or queued kernels would run off the clock
        self._stopped = stopped = time.perf_counter()
        try:
            yield
        finally:
            self._origin += time.perf_counter() - stopped
            self._stopped = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        nested, self._waiting, began = self._waiting, True, self.now()
        try:
            yield
        finally:
            self._waiting = nested
            self.waited += 0 if nested else self.now() - began
