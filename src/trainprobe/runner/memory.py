"""Watching a worker's host memory, so that it is stopped before the machine suffers."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainprobe.units import format_size
from trainprobe.worker.processes import descendants

_MIB = 2**20
_SURVEY_SECONDS = 0.25
_RELAXED_SURVEY_SECONDS = 3.0
_LOOK_SECONDS = (0.02, 0.25)  # rarely while there is room: each look disturbs a timed CPU run
_FILL_RATE = 32 << 30  # bytes in a second, more than any program can touch
_BLAMELESS_GROWTH = 128 * _MIB  # a worker that has taken less is not why the machine is full

# For cgroup versions 2 and 1: the limit, the usage, and the page cache that can be dropped.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


@dataclass(frozen=True)
class Room:
    total: int
    available: int

    @property
    def is_short(self) -> bool:
        """The margin covers what a fast allocator takes between two looks."""
        return self.available < min(max(self.total // 20, 192 * _MIB), 2048 * _MIB)


def rooms(cgroups: list[Path]) -> list[Room]:
    """The machine's memory, and that of each container limit above this process."""
    machine = psutil.virtual_memory()
    found = [Room(machine.total, machine.available), *map(_cgroup_room, cgroups)]
    return [room for room in found if room is not None]


def limited_cgroups(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[Path]:
    folders = set()
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                base = mount / "memory" if controllers else mount
                folders |= {base / part for part in (own, *own.parents)}
    return [folder for folder in sorted(folders) if _cgroup_room(folder) is not None]


def _cgroup_room(folder: Path) -> Room | None:
    for limit_file, usage_file, cache_keys in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # no limit reads as "max"
            limit = int((folder / limit_file).read_text())
            used = int((folder / usage_file).read_text())
            with contextlib.suppress(OSError):
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used -= sum(int(stat.get(key, 0)) for key in cache_keys)
            return Room(limit, limit - used) if limit < 2**60 else None
    return None


class MemoryWatch:
    """The memory of one trial: its process, and what the others under the server add to it."""

    def __init__(self, server: psutil.Process, limit: int | None) -> None:
        self.peak = 0
        self._server = server
        self._limit = limit
        self._cgroups = limited_cgroups()
        self._first: int | None = None
        self._others = 0
        self.interval = _LOOK_SECONDS[0]  # until the next look is due
        self._next_survey = time.monotonic() + _SURVEY_SECONDS

    def look(self, worker: psutil.Process) -> str | None:
        """Take a sample, and say why the trial must stop, if it must."""
        found = rooms(self._cgroups)
        short = [room for room in found if room.is_short]
        if short or time.monotonic() >= self._next_survey:
            self._survey(worker)
        try:
            used = worker.memory_info().rss + self._others
        except psutil.Error:
            return None
        self._first = used if self._first is None else self._first
        self.peak = max(self.peak, used)
        left = min(room.available for room in found)
        left = left if self._limit is None else min(left, self._limit - used)
        self.interval = min(max(left / _FILL_RATE, _LOOK_SECONDS[0]), _LOOK_SECONDS[1])
        if short and used - self._first > _BLAMELESS_GROWTH:
            return (
                f"The program was stopped at {format_size(used)} of host memory, with only "
                f"{format_size(max(0, short[0].available))} of this machine's "
                f"{format_size(short[0].total)} left. Free some memory, or give it less data "
                "to load."
            )
        return self.over_limit()

    def over_limit(self) -> str | None:
        if self._limit is None or self.peak <= self._limit:
            return None
        return (
            f"The program reached {format_size(self.peak)} of host memory, "
            f"over the {format_size(self._limit)} that --memory allows."
        )

    def _survey(self, worker: psutil.Process) -> None:
        """Count only what each other process has to itself: forks share most of their pages."""
        start = time.monotonic()
        self._others = 0
        for process in descendants(self._server):
            if process.pid != worker.pid:
                with contextlib.suppress(psutil.Error):
                    try:
                        self._others += process.memory_full_info().uss
                    except psutil.AccessDenied:
                        self._others += process.memory_info().rss
        now = time.monotonic()
        pause = _RELAXED_SURVEY_SECONDS if self._limit is None else _SURVEY_SECONDS
        self._next_survey = now + max(pause, 10 * (now - start))
