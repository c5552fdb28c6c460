"""A run's recorded allocations, put through the allocator again at another capacity."""

from trainprobe.gpu.allocator.blocks import Block
from trainprobe.gpu.allocator.caching import CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import AllocatorConfig
from trainprobe.records.activity import Activity

_TAKE, _FREE, _EMPTY = range(3)


class Rerun:
    def __init__(self, activity: Activity) -> None:
        self._allocations = allocations = activity.allocations
        self._config = AllocatorConfig(**activity.allocator_settings)
        events = [(each.born, _TAKE, i) for i, each in enumerate(allocations)]
        events += [(each.died, _FREE, i) for i, each in enumerate(allocations) if each.died]
        self._events = sorted([*events, *((tick, _EMPTY, 0) for tick in activity.emptied)])

    def reserved(self, capacity: int | None) -> int | None:
        """The most that its segments would take. None if it would run out."""
        allocator = CachingAllocator(capacity, self._config)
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
