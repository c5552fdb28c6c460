"""How much other processes get in the way."""

import contextlib
import os
import time

_SPIN_SECONDS = 0.2
_now = time.perf_counter  # the real one


class RunQueue:
    """Where the thread that makes this waits for a free core. Only Linux says for how long."""

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        try:
            return 0.0 if self._file is None else int(os.pread(self._file, 99, 0).split()[1]) / 1e9
        except (OSError, ValueError, IndexError):  # the program has closed the file
            return 0.0


class UnhinderedWatch:
    """The time since its making, less what its thread has spent waiting for a core."""

    def __init__(self) -> None:
        self._queue = RunQueue()
        self._began = _now() - self._queue.seconds()

    def seconds(self) -> float:
        return _now() - self._queue.seconds() - self._began


def slowdown() -> float:
    """How many times longer a computation takes now than it would with a core to itself."""
    began, worked = time.perf_counter(), time.thread_time()
    while (passed := time.perf_counter() - began) < _SPIN_SECONDS:
        pass
    return passed / max(time.thread_time() - worked, 1e-3)
