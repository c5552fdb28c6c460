"""Decides which trials may run side by side. Each has a lane, with servers of its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from trainprobe.runner.connection import Connection
from trainprobe.runner.memory import limited_cgroups, rooms
from trainprobe.worker.processes import cores

MOST = 4
_SPARE = 2  # times what the largest trial took, which must be free for one more to start
_IDLE = 0.7  # of a core
_LOOK_SECONDS = 0.3


@dataclass(eq=False)
class Lane:
    servers: dict[str, Connection] = field(default_factory=dict)  # by device
    is_crowded: bool = False  # another trial has run beside its present one
    typed: dict[str, dict[str, str]] = field(default_factory=dict)  # the variables of each


class Lanes:
    """A trial never waits for a new lane's imports: one is prepared while the others work."""

    def __init__(self) -> None:
        self.all = [Lane()]
        self.largest = 0  # bytes of host memory. Until a trial has shown that, they run alone.
        self._free = list(self.all)
        self._running = 0
        self._is_reserved = self._is_growing = False
        self._changed = threading.Condition()

    @contextmanager
    def alone(self) -> Iterator[Lane]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            self._is_reserved = True
            lane = self._take()
        try:
            yield lane
        finally:
            self._give_back(lane)

    @contextmanager
    def shared(self, prepare: Callable[[Lane], None]) -> Iterator[Lane]:
        with self._changed:
            while self._running and not self._has_room():
                if not self._free:
                    self.grow(prepare)
                self._changed.wait()
            lane = self._take()
        try:
            yield lane
        finally:
            self._give_back(lane)

    def grow(self, prepare: Callable[[Lane], None]) -> None:
        """Begin to prepare one more lane, if there is a core for it."""
        with self._changed:
            if not self._is_growing and len(self.all) < min(cores(), MOST):
                self._is_growing = True
                threading.Thread(target=self._grow, args=[prepare], daemon=True).start()

    def has_room_for_two(self) -> bool:
        with self._changed:
            return len(self._free) > 1 and self._has_room()

    def _has_room(self) -> bool:
        is_open = bool(self._free and self.largest) and not self._is_reserved
        return is_open and _free_memory() > _SPARE * self.largest

    def _take(self) -> Lane:
        self._running += 1
        lane = self._free.pop(0)
        lane.is_crowded = False
        for each in self.all if self._running > 1 else ():
            each.is_crowded = True
        return lane

    def _give_back(self, lane: Lane) -> None:
        with self._changed:
            self._running, self._is_reserved = self._running - 1, False
            self._free.insert(0, lane)
            self._changed.notify_all()

    def _grow(self, prepare: Callable[[Lane], None]) -> None:
        busy = psutil.cpu_percent(_LOOK_SECONDS, percpu=True)
        lanes = []
        if len(busy) - sum(busy) / 100 > _IDLE and _free_memory() > _SPARE * self.largest:
            lanes = [Lane()]
            self.all += lanes
            prepare(lanes[0])
        with self._changed:
            self._free += lanes
            self._is_growing = False
            if lanes:
                self._changed.notify_all()


def _free_memory() -> int:
    return min(room.available for room in rooms(limited_cgroups()))
