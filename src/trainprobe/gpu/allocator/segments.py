"""The allocator's dealings with the driver: taking segments and pages, and giving them back."""

from bisect import bisect_left
from collections.abc import Callable

from trainprobe.gpu.allocator.blocks import FREE, UNMAPPED, Block, Pool
from trainprobe.gpu.allocator.config import MIB, AllocatorConfig
from trainprobe.gpu.allocator.counters import Counter
from trainprobe.units import round_up

_BASE_ADDRESS = 0x7F00_0000_0000
_SMALL_SEGMENT = 2 * MIB
_OWN_SEGMENT_FROM = 10 * MIB  # a request this large gets a segment of its own size
_UNLIMITED_RANGE = 1 << 42  # addresses for an expandable segment on a card without a capacity


class SegmentCache:
    """The memory that is reserved from the device, whatever it is used for."""

    def __init__(self, capacity: int | None, config: AllocatorConfig) -> None:
        self.capacity = capacity  # what segments may take; None is unlimited
        self.config = config
        self.limit: int | None = None  # the cap of set_per_process_memory_fraction
        self.reserved = 0
        self.peak_reserved = 0
        # Called with the address, the signed change in size, and the stream.
        self.on_segment: Callable[[int, int, int], None] | None = None
        # The pools of CUDA graphs are streams that keep their segments. This counts their users.
        self.private: dict[int, int] = {}
        self._small: dict[int, Pool] = {}
        self._large: dict[int, Pool] = {}
        self._segments = Counter()
        self._oversize_segments = Counter()
        self._driver_calls = {"num_device_alloc": 0, "num_device_free": 0}
        self._next_address = _BASE_ADDRESS
        self._page_sizes: dict[Pool, int] = {}

    def place(self, size: int) -> int:
        """The address of a new segment. Override it to replay a real driver's choices.

        Among equal free blocks torch takes the lowest, so the order matters. On Linux addresses
        mostly fall, and only that order gives the reserved peaks measured with torch 2.14.
        """
        self._next_address -= round_up(size, _SMALL_SEGMENT)
        return self._next_address

    def leave_pool(self, stream: int) -> None:
        self.private[stream] -= 1

    def _pools(self) -> list[Pool]:
        return [*self._large.values(), *self._small.values()]

    def _segment_size(self, pool: Pool, size: int) -> int:
        if pool.small:
            return _SMALL_SEGMENT
        if size < _OWN_SEGMENT_FROM:
            return self.config.large_segment_size
        return round_up(size, _SMALL_SEGMENT)

    def _cap(self) -> int | None:
        fraction = self.config.per_process_memory_fraction
        if self.limit is None and fraction < 1 and self.capacity is not None:
            return int(fraction * self.capacity)
        return self.limit

    def _has_room(self, size: int, bound: int | None) -> bool:
        return bound is None or self.reserved + size <= bound

    def _grow(self, pool: Pool, size: int) -> Block | None:
        """Reserve enough for a free block of `size`, and return it; None if there is no room."""
        segment_size = self._segment_size(pool, size)
        # torch holds the cap against a whole segment, even where it would map fewer pages.
        if not self._has_room(segment_size, self._cap()):
            return None
        if self.config.expandable_segments:
            return self._expand(pool, size)
        if not self._has_room(segment_size, self.capacity):
            return None
        return self._add_segment(pool, segment_size)

    def _add_segment(self, pool: Pool, size: int) -> Block:
        block = Block(self.place(size), size, pool, False, FREE)
        pool.segments[block.address] = block
        self._account(block, 1)
        return pool.add(block)

    def _release_segment(self, block: Block) -> None:
        block.pool.remove(block)
        del block.pool.segments[block.address]
        self._account(block, -1)

    def _account(self, block: Block, sign: int) -> None:
        usage = block.pool.usage
        self.reserved += sign * block.size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        usage.reserved.change(sign * block.size)
        self._driver_calls["num_device_alloc" if sign > 0 else "num_device_free"] += 1
        if not block.expandable:
            usage.segments.change(sign)
            self._segments.change(sign)
            if block.size >= self.config.max_split_size:
                self._oversize_segments.change(sign)
        if self.on_segment is not None:
            self.on_segment(block.address, sign * block.size, block.stream)

    def _release_all(self) -> None:
        for pool in self._pools():
            for _, _, block in [] if self.private.get(pool.stream) else list(pool.free):
                if block.expandable:
                    self._unmap(block)
                elif block.is_whole_segment:
                    self._release_segment(block)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Give back blocks that may not be split; say whether that made room for `size`."""
        wanted = max(size, self.config.max_split_size)
        first = bisect_left(pool.free, (self.config.max_split_size,))
        blocks = [block for _, _, block in pool.free[first:] if block.is_whole_segment]
        sufficient = [block for block in blocks if block.size >= wanted]
        for block in sufficient or reversed(blocks):
            self._release_segment(block)
            wanted -= block.size
            if wanted <= 0:
                return True
        return False

    def _collect_garbage(self) -> None:
        """Above the threshold, give back large segments that have been idle longer than most."""
        cap, threshold = self._cap(), self.config.garbage_collection_threshold
        if cap is None or not threshold:
            return
        idle = [b for pool in self._large.values() for _, _, b in pool.free if b.is_whole_segment]
        idle = [block for block in idle if not self.private.get(block.stream)]
        while idle and self.reserved > threshold * cap:
            mean = sum(block.idle_since for block in idle) / len(idle)
            for block in idle:
                if block.idle_since <= mean:
                    self._release_segment(block)
            idle = [block for block in idle if block.idle_since > mean]

    def _expand(self, pool: Pool, size: int) -> Block | None:
        """Map pages at the lowest address where `size` bytes can become one free block."""
        block = self._find_gap(pool, size) or self._add_range(pool, size)
        while block.state == UNMAPPED or block.size < size:
            gap, have = (block, 0) if block.state == UNMAPPED else (block.next, block.size)
            assert gap is not None
            pages = min(round_up(size - have, self._page_sizes[pool]), gap.size)
            if not self._has_room(pages, self.capacity):
                return None
            if pages < gap.size:
                gap.split(pages)
            self._account(gap, 1)
            block = pool.add(gap)
        return block

    def _find_gap(self, pool: Pool, size: int) -> Block | None:
        for first in pool.segments.values():
            start, span = None, 0
            for block in first.onwards() if first.expandable else ():
                if block.state not in (FREE, UNMAPPED):
                    start, span = None, 0
                    continue
                start, span = start or block, span + block.size
                if span >= size:
                    return start
        return None

    def _add_range(self, pool: Pool, size: int) -> Block:
        """Set addresses aside for an expandable segment, which costs no memory."""
        page = _SMALL_SEGMENT if pool.small else self.config.large_segment_size
        page = self._page_sizes.setdefault(pool, page)
        span = _UNLIMITED_RANGE if self.capacity is None else self.capacity * 9 // 8
        span = round_up(max(span, size), page)
        # Pages are counted from address zero, so the range starts on a page boundary.
        block = Block(round_up(self.place(span + page), page), span, pool, True, UNMAPPED)
        pool.segments[block.address] = block
        return block

    def _unmap(self, block: Block) -> None:
        """Give back the whole pages inside a free block of an expandable segment."""
        pool = block.pool
        page = self._page_sizes[pool]
        start = round_up(block.address, page)
        end = (block.address + block.size) // page * page
        if start >= end:
            return
        pool.remove(block)
        edges = []
        if start > block.address:
            edges.append(block)
            block = block.split(start - block.address)
        if block.size > end - start:
            edges.append(block.split(end - start))
        block.state = UNMAPPED
        for edge in edges:
            pool.add(edge)
        self._account(block, -1)
        if block.next is not None and block.next.state == UNMAPPED:
            block.absorb(block.next)
        if block.prev is not None and block.prev.state == UNMAPPED:
            block.prev.absorb(block)
