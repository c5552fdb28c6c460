"""The caching allocator: best fit from the cache, else a new segment, else release and retry.

Not modelled: MemPool and the cudaMallocAsync backend.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

from trainprobe.gpu.allocator import statistics
from trainprobe.gpu.allocator.blocks import ALLOCATED, FREE, PENDING, Block, Pool
from trainprobe.gpu.allocator.config import MIB, UNLIMITED, AllocatorConfig
from trainprobe.gpu.allocator.counters import Counter, Usage
from trainprobe.gpu.allocator.segments import SegmentCache

_DEFAULTS = AllocatorConfig()


class OutOfMemory(Exception):
    """No room, even after releasing the cache. `tried` is torch's "Tried to allocate" figure."""

    def __init__(self, tried: int) -> None:
        super().__init__(tried)
        self.tried = tried


class CachingAllocator(SegmentCache):
    """One device's allocator. `capacity` is what its segments may take; None is unlimited.

    Any thread may call it, and so may a finalizer that interrupts another call.
    """

    def __init__(self, capacity: int | None, config: AllocatorConfig = _DEFAULTS) -> None:
        super().__init__(capacity, config)
        self.allocated = 0
        self.peak_allocated = 0
        self.on_emptied: Callable[[], None] = lambda: None  # `empty_cache` has released something
        self.retries = 0
        self.ooms = 0
        self._usage = {"small_pool": Usage(), "large_pool": Usage()}
        self._count = self._peak_count = 0
        self._requested = self._peak_requested = 0
        self._oversize = Counter()
        self._sampled: dict[str, Counter] = {}
        self._syncs = 0
        self._pending: list[Block] = []
        self._lock = RLock()
        self._busy = False
        self._postponed: list[Block] = []  # freed by the garbage collector in mid-call

    def malloc(self, size: int, stream: int = 0) -> Block:
        """Allocate `size` bytes, more than zero. Raises OutOfMemory."""
        if size <= 0:
            raise ValueError(f"cannot allocate {size} bytes")
        with self._lock:
            self._busy = True
            try:
                return self._malloc(size, stream)
            finally:
                if self._postponed:
                    self._free_postponed()
                self._busy = False

    def free(self, block: Block) -> None:
        """Return `block` to the cache, once the streams recorded on it have caught up."""
        with self._lock:
            if self._busy:
                self._postponed.append(block)
                return
            self._busy = True
            try:
                self._free(block)
            finally:
                if self._postponed:
                    self._free_postponed()
                self._busy = False

    def record_stream(self, block: Block, stream: int) -> None:
        """Note that `stream` uses `block`, so that a free has to wait for it."""
        if stream != block.stream:
            block.users = {stream, *(block.users or ())}

    def complete_events(self, stream: int | None = None) -> None:
        """Let the frees that wait for `stream` (None: for any stream) happen."""
        if self._pending:
            with self._exclusive() as entered:
                if entered:
                    self._complete(stream)

    def pending(self) -> list[tuple[Block, set[int] | None]]:
        """The frees that are waiting now, to be given to `complete` later."""
        return [(block, block.users) for block in self._pending]

    def complete(self, frees: list[tuple[Block, set[int] | None]]) -> None:
        """Let these frees happen. A block that has been used again since has other users."""
        for block, users in frees:
            if users and block.users is users:
                block.users = {-1}  # a stream that no other block waits for
        self.complete_events(-1)

    def empty_cache(self) -> None:
        """Give every wholly free segment and page back to the device."""
        with self._exclusive() as entered:
            if entered:
                before = self.reserved
                self._flush()
                if self.reserved < before:
                    self.on_emptied()

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved
        self._peak_count, self._peak_requested = self._count, self._requested
        for usage in self._usage.values():
            usage.reset_peaks()
        for each in (self._oversize, self._segments, self._oversize_segments):
            each.peak = each.current
        for each in self._sampled.values():
            each.peak = 0

    def stats(self) -> dict[str, int]:
        """The flat dictionary of torch.cuda.memory_stats()."""
        with self._exclusive():
            peaks = {
                "allocation": self._peak_count,
                "allocated_bytes": self.peak_allocated,
                "requested_bytes": self._peak_requested,
                "segment": self._segments.peak,
                "reserved_bytes": self.peak_reserved,
            }
            counters = statistics.exact_counters(self._usage, peaks)
            counters |= statistics.active_counters(counters, self._pending)
            counters |= statistics.sample_split_blocks(self._pools(), self._sampled)
            counters["oversize_allocations"] = self._oversize
            counters["oversize_segments"] = self._oversize_segments
            max_split = self.config.max_split_size
            return statistics.flatten(
                counters,
                max_split_size=-1 if max_split == UNLIMITED else max_split,
                num_alloc_retries=self.retries,
                num_ooms=self.ooms,
                num_oom_rejections=0,
                num_sync_all_streams=self._syncs,
                **self._driver_calls,
            )

    def segments(self) -> list[dict[str, Any]]:
        """The list that torch.cuda.memory_snapshot() returns, without stack frames."""
        with self._exclusive():
            return statistics.snapshot(self._pools())

    @contextmanager
    def _exclusive(self) -> Iterator[bool]:
        """The guard that malloc and free spell out for speed. Yields False inside another call."""
        with self._lock:
            if self._busy:
                yield False
                return
            self._busy = True
            try:
                yield True
            finally:
                if self._postponed:
                    self._free_postponed()
                self._busy = False

    def _free_postponed(self) -> None:
        """While still busy, so that a long list does not recurse."""
        while self._postponed:
            self._free(self._postponed.pop(0))

    def _malloc(self, requested: int, stream: int) -> Block:
        config = self.config
        if config.roundup_power2_divisions:
            size = config.rounded(requested)
        else:
            size = (requested + 511) & -512
        small = size <= MIB
        pool = (self._small if small else self._large).get(stream) or self._add_pool(stream, small)
        block = self._take_cached(pool, size) or self._take_new(pool, size)

        spare = block.size - size
        if small or config.expandable_segments:
            worth_splitting = spare >= 512
        else:
            worth_splitting = spare > MIB and size < config.max_split_size
        if worth_splitting:
            rest = block.split(size)
            insort(pool.free, (spare, rest.address, rest))
        block.state = ALLOCATED
        block.requested = requested
        self._count_allocation(block)
        return block

    def _add_pool(self, stream: int, small: bool) -> Pool:
        pool = Pool(stream, small, self._usage["small_pool" if small else "large_pool"])
        (self._small if small else self._large)[stream] = pool
        return pool

    def _take_cached(self, pool: Pool, size: int) -> Block | None:
        free, config = pool.free, self.config
        index = bisect_left(free, (size,))
        if index == len(free):
            return None
        block = free[index][2]
        if block.expandable:
            index = self._skip_growable(free, index)
            if index == len(free):
                return None
            block = free[index][2]
        if block.size >= config.max_split_size and (
            size < config.max_split_size or block.size >= size + config.max_non_split_rounding
        ):
            return None
        del free[index]
        return block

    def _skip_growable(self, free: list[tuple[int, int, Block]], index: int) -> int:
        """Prefer a block that cannot grow, so that an expandable segment's end stays free."""
        if not self.config.expandable_segments:  # switched off since: its blocks are left alone
            while index < len(free) and free[index][2].expandable:
                index += 1
            return index
        while (
            index + 1 < len(free)
            and free[index + 1][2].growable_size < free[index][2].growable_size
        ):
            index += 1
        return index

    def _take_new(self, pool: Pool, size: int) -> Block:
        self._collect_garbage()
        block = self._grow(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._grow(pool, size)
        if block is None:
            self._flush()
            self.retries += 1
            block = self._grow(pool, size)
        if block is None:
            self.ooms += 1
            raise OutOfMemory(self._segment_size(pool, size))
        pool.remove(block)
        return block

    def _count_allocation(self, block: Block) -> None:
        size, requested, usage = block.size, block.requested, block.pool.usage
        self.allocated = level = self.allocated + size
        if level > self.peak_allocated:
            self.peak_allocated = level
        self._requested = level = self._requested + requested
        if level > self._peak_requested:
            self._peak_requested = level
        self._count = level = self._count + 1
        if level > self._peak_count:
            self._peak_count = level
        usage.size = level = usage.size + size
        if level > usage.peak_size:
            usage.peak_size = level
        usage.requested = level = usage.requested + requested
        if level > usage.peak_requested:
            usage.peak_requested = level
        usage.count = level = usage.count + 1
        if level > usage.peak_count:
            usage.peak_count = level
        usage.total_size += size
        usage.total_requested += requested
        usage.total_count += 1
        if size >= self.config.max_split_size:
            self._oversize.change(1)

    def _free(self, block: Block) -> None:
        if block.state != ALLOCATED:
            raise ValueError(f"{block} is not allocated")
        size, usage = block.size, block.pool.usage
        self.allocated -= size
        self._count -= 1
        usage.size -= size
        usage.count -= 1
        if size >= self.config.max_split_size:
            self._oversize.change(-1)
        if block.users:
            block.state = PENDING
            self._pending.append(block)
        else:
            self._recycle(block)

    def _recycle(self, block: Block) -> None:
        pool = block.pool
        self._requested -= block.requested
        pool.usage.requested -= block.requested
        pool.add(block)

    def _complete(self, stream: int | None) -> None:
        for block in self._pending:
            if stream is None or block.users == {stream}:
                block.users = None
            elif block.users:
                block.users.discard(stream)
            if not block.users:
                self._recycle(block)
        self._pending = [block for block in self._pending if block.state != FREE]

    def _flush(self) -> None:
        self._syncs += 1
        self._complete(None)
        self._release_all()
