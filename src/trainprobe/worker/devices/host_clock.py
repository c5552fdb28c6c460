"""The time that the program's own Python takes here, without the simulator or other processes."""

import time

from trainprobe.gpu.device.backend import busy
from trainprobe.worker.queueing import RunQueue

_TURN = 3e-4  # seconds; no other process has had a turn in a shorter stretch
_now = time.perf_counter  # the real one


class HostClock:
    def follow_this_thread(self) -> None:
        self._queue = RunQueue()
        self._wall, self._kernels, self._queued = _now(), busy.seconds, self._queue.seconds()
        self._lost = 0.0

    def read(self) -> float:
        wall, kernels = busy.since or _now(), busy.seconds
        if (stretch := wall - self._wall) > _TURN:
            before, self._queued = self._queued, self._queue.seconds()
            outside = stretch - (kernels - self._kernels)
            self._lost += outside * min(max(self._queued - before, 0) / stretch, 1)
        self._wall, self._kernels = wall, kernels
        return wall - kernels - self._lost
