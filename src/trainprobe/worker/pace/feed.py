"""Times a loader's workers, by taking their first batches as fast as they can make them."""

import contextlib
import math
import statistics
import time
from collections import deque
from typing import Any

import psutil

from trainprobe.records.loops import Feed
from trainprobe.worker.pace.batches import shapes
from trainprobe.worker.pace.hurry import Few
from trainprobe.worker.processes import cores

# Batches that are read ahead stay in shared memory, with a file descriptor for each tensor.
_MOST_ELEMENTS = 32 << 20
_MOST_TENSORS = 256


class ReadAhead:
    """Gives the same batches in the same order, and any error in its place among them."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self._kept: deque[Any] = deque()
        self._error: Exception | None = None

    def __next__(self) -> Any:
        if self._kept:
            return self._kept.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return next(self.batches)

    def time_workers(self, first: Any, workers: int, seconds: float) -> Feed | None:
        """Call this as the first batch arrives. None if the loader ends within one round.

        Workers take turns, so only whole rounds are timed: from one worker's batch to its next.
        """
        found = shapes(first.batch if isinstance(first, Few) else first)
        elements = sum(math.prod(shape) for _, shape in found)
        room = min(_MOST_ELEMENTS // max(elements, 1), _MOST_TENSORS // max(len(found), 1))
        children = psutil.Process().children()
        work, began = _cpu_seconds(children), time.perf_counter()
        count, elapsed = 0, 0.0
        while not count or (elapsed < seconds and count + workers <= room):
            if not self._read(workers):
                break
            count, elapsed = count + workers, time.perf_counter() - began
        if not count:
            return None
        busy = (_cpu_seconds(children) - work) / (time.perf_counter() - began)
        # A worker's first batch has its start in it, and those that were hurried took less time.
        whole = [each.seconds for each in list(self._kept)[workers - 1 :] if isinstance(each, Few)]
        each = statistics.mean(whole) / workers if whole else 0.0
        return Feed(max(elapsed / count, each), min(busy, workers, cores()), count)

    def _read(self, count: int) -> bool:
        try:
            for _ in range(count):
                self._kept.append(next(self.batches))
        except Exception as error:  # StopIteration too
            self._error = error
        return self._error is None


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
