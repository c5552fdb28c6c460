"""Blocks, and the pools that keep the free ones in best-fit order."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from trainprobe.gpu.allocator.counters import Usage

FREE = 0
ALLOCATED = 1
PENDING = 2  # freed by its owner, but another stream may still be using it
UNMAPPED = 3  # addresses in an expandable segment with no memory behind them


class Block:
    """A range of one segment, linked to its neighbours.

    The allocator reuses and resizes a block once it is freed, so read it before that.
    """

    __slots__ = (
        "address",
        "expandable",
        "idle_since",
        "next",
        "pool",
        "prev",
        "requested",
        "size",
        "state",
        "stream",
        "users",
    )

    def __init__(self, address: int, size: int, pool: "Pool", expandable: bool, state: int) -> None:
        self.address = address
        self.size = size
        self.requested = 0
        self.pool = pool
        self.stream = pool.stream
        self.expandable = expandable
        self.state = state
        self.prev: Block | None = None
        self.next: Block | None = None
        self.users: set[int] | None = None  # other streams, from record_stream
        self.idle_since = 0  # the pool's allocation count when the segment fell wholly free

    def __repr__(self) -> str:
        return f"Block(address={self.address:#x}, size={self.size}, stream={self.stream})"

    @property
    def is_whole_segment(self) -> bool:
        return self.prev is None and self.next is None and not self.expandable

    @property
    def growable_size(self) -> int:
        """The size with the unmapped range that follows, if one does."""
        after = self.next
        return self.size + (after.size if after and after.state == UNMAPPED else 0)

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes and return the rest, in the same state."""
        rest = Block(self.address + size, self.size - size, self.pool, self.expandable, self.state)
        rest.prev = self
        rest.next = after = self.next
        if after is not None:
            after.prev = rest
        self.next = rest
        self.size = size
        return rest

    def absorb(self, after: "Block") -> None:
        """Grow over `after`, the next block."""
        self.size += after.size
        self.next = beyond = after.next
        if beyond is not None:
            beyond.prev = self

    def onwards(self) -> Iterator["Block"]:
        """This block and those after it in the segment."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.next


class Pool:
    """The small or the large segments of one stream."""

    __slots__ = ("free", "segments", "small", "stream", "usage")

    def __init__(self, stream: int, small: bool, usage: Usage) -> None:
        self.stream = stream
        self.small = small
        self.usage = usage
        self.free: list[tuple[int, int, Block]] = []  # sorted by size, then address
        self.segments: dict[int, Block] = {}  # first blocks by address; merging keeps them

    def remove(self, block: Block) -> None:
        del self.free[bisect_left(self.free, (block.size, block.address))]

    def add(self, block: Block) -> Block:
        """Mark `block` free, merge it with free neighbours, and return the result."""
        free = self.free
        block.state = FREE
        before, after = block.prev, block.next
        if after is not None and after.state == FREE:
            del free[bisect_left(free, (after.size, after.address))]
            block.absorb(after)
        if before is not None and before.state == FREE:
            del free[bisect_left(free, (before.size, before.address))]
            before.absorb(block)
            block = before
        block.idle_since = self.usage.total_count
        insort(free, (block.size, block.address, block))
        return block
