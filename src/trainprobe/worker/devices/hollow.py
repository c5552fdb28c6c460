"""Counts the host memory that the real run would take for weights which are hollow here."""

import functools
import weakref
from typing import Any

import psutil

from trainprobe.gpu.device import host


class Hollow:
    def __init__(self) -> None:
        self.live = 0
        self.peak = 0  # together with the resident memory of that moment
        self._process = psutil.Process()
        make = host.hollow

        @functools.wraps(make)
        def counting(nbytes: int) -> Any:
            storage = make(nbytes)
            self.live += nbytes
            weakref.finalize(storage, self._freed, nbytes).atexit = False
            self.peak = max(self.peak, self.live + self._process.memory_info().rss)
            return storage

        host.hollow = counting

    def _freed(self, nbytes: int) -> None:
        self.live -= nbytes
