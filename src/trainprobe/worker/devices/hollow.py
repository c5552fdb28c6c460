"""Counts the host memory that the real run would take for weights which are hollow here."""

import functools
import math
import time
import weakref
from typing import Any

import psutil

from trainprobe.gpu.device import host

_LOOK_SECONDS = 0.005
_now = time.perf_counter  # the real one


class Hollow:
    def __init__(self) -> None:
        self.live = 0
        self.peak = 0  # together with the resident memory of that moment
        self._process = psutil.Process()
        self._last = -math.inf, 0  # when the resident bytes were read, and what they were
        make = host.hollow

        @functools.wraps(make)
        def counting(nbytes: int) -> Any:
            storage = make(nbytes)
            self.live += nbytes
            weakref.finalize(storage, self._freed, nbytes).atexit = False
            self.peak = max(self.peak, self.live + self._resident())
            return storage

        host.hollow = counting

    def _resident(self) -> int:
        """A checkpoint makes hundreds of storages at once, and reading costs more than each."""
        if _now() > self._last[0] + _LOOK_SECONDS:
            self._last = _now(), self._process.memory_info().rss
        return self._last[1]

    def _freed(self, nbytes: int) -> None:
        self.live -= nbytes
