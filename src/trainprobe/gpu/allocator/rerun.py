"""A run's recorded allocations, put through the allocator again at another capacity."""

import math

from trainprobe.gpu.allocator.blocks import Block
from trainprobe.gpu.allocator.caching import CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import AllocatorConfig
from trainprobe.records.activity import Activity

_TAKE, _FREE, _EMPTY = range(3)


class _Noting(CachingAllocator):
    refused: float = math.inf  # the least capacity that would have changed an answer

    def _has_room(self, size: int, bound: int | None) -> bool:
        if not (has_room := super()._has_room(size, bound)):
            self.refused = min(self.refused, self.reserved + size)
        return has_room


class Rerun:
    def __init__(self, activity: Activity) -> None:
        self._allocations = allocations = activity.allocations
        self._config = AllocatorConfig(**activity.allocator_settings)
        events = [(each.born, _TAKE, i) for i, each in enumerate(allocations)]
        events += [(each.died, _FREE, i) for i, each in enumerate(allocations) if each.died]
        self._events = sorted([*events, *((tick, _EMPTY, 0) for tick in activity.emptied)])
        self._known: list[tuple[float, float, int | None]] = []  # for a range of capacities

    def reserved(self, capacity: int | None) -> int | None:
        """The most that its segments would take. None if it would run out."""
        room, config = math.inf if capacity is None else capacity, self._config
        for least, most, found in self._known:
            if least <= room <= most:
                return found
        allocator = _Noting(capacity, config)
        found = self._run(allocator)
        # These settings go by the capacity itself, and not only by what fits in it.
        is_particular = config.expandable_segments or config.per_process_memory_fraction < 1
        alike = (room, room) if is_particular else (allocator.peak_reserved, allocator.refused - 1)
        self._known.append((*alike, found))
        return found

    def _run(self, allocator: CachingAllocator) -> int | None:
        blocks: dict[int, Block] = {}
        for _, kind, index in self._events:
            if kind == _EMPTY:
                allocator.empty_cache()
            elif kind == _TAKE:
                each = self._allocations[index]
                try:
                    blocks[index] = allocator.malloc(each.requested, each.stream)
                except OutOfMemory:
                    if not each.is_optional:
                        return None
            elif block := blocks.pop(index, None):
                allocator.free(block)
        return allocator.peak_reserved
