"""The card's memory: the simulated allocator, and the table of everything that it handed out."""

import os
from collections.abc import Callable

import torch

from trainprobe.gpu.allocator.caching import Block, CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import AllocatorConfig
from trainprobe.records.activity import Allocation, Reading, Role, SegmentChange, Site
from trainprobe.units import format_size

Held = tuple[Block, Allocation]


class Ledger:
    """Allocates, and remembers for whom."""

    def __init__(self, total: int, context: int, capped: bool) -> None:
        self.total = total
        self.outside = context
        self.allocator = CachingAllocator(max(total - context, 0) if capped else None)
        self.allocator.on_segment = self._note_segment
        self.allocations: list[Allocation] = []
        self.segments: list[SegmentChange] = []
        self.where: Callable[[], tuple[Site | None, str]] = lambda: (None, "")
        self.on_failure: Callable[[int], None] = lambda tried: None
        self.configured = False
        self.tick = 0
        self._held = self._blocks = 0
        # Apart from the allocator's own peaks, which the program may reset.
        self._peak_allocated = self._peak_reserved = 0

    def take(self, size: int, stream: int, role: Role = "") -> Held:
        """Allocate, or raise as CUDA does."""
        try:
            return self._take(size, stream, role)
        except OutOfMemory as error:
            tried = error.tried
        self.on_failure(tried)
        raise torch.OutOfMemoryError(self._complaint(tried))

    def take_if_free(self, size: int, stream: int) -> Held | None:
        """Allocate a workspace that its kernel can do without."""
        try:
            return self._take(size, stream, "workspace")
        except OutOfMemory:
            return None

    def give_back(self, held: Held) -> None:
        block, allocation = held
        self.tick += 1
        allocation.died = self.tick
        self._held -= -(-allocation.requested // 512) * 512
        self._blocks -= 1
        self.allocator.free(block)

    def take_outside(self, size: int) -> None:
        """Count memory that a library takes from the driver, past the caching allocator."""
        self.outside += size
        if self.allocator.capacity is not None:
            self.allocator.capacity = max(self.allocator.capacity - size, 0)

    def free_bytes(self) -> int:
        return max(self.total - self.outside - self.allocator.reserved, 0)

    def read(self, operators: int) -> Reading:
        """The present figures. Starts the peaks afresh."""
        allocated, reserved = self.allocator.allocated, self.allocator.reserved
        peaks = max(self._peak_allocated, allocated), max(self._peak_reserved, reserved)
        self._peak_allocated, self._peak_reserved = allocated, reserved
        return Reading(
            allocated,
            reserved,
            *peaks,
            self.outside,
            self._held,
            self._blocks,
            self.tick,
            operators,
        )

    def _take(self, size: int, stream: int, role: Role) -> Held:
        allocator = self.allocator
        if not self.configured:  # scripts set the variable at any time before their first tensor
            allocator.config = AllocatorConfig.from_environment(os.environ)
            self.configured = True
        block = allocator.malloc(size, stream)
        self.tick += 1
        self._held += -(-size // 512) * 512
        self._blocks += 1
        if allocator.allocated > self._peak_allocated:
            self._peak_allocated = allocator.allocated
        site, module = self.where()
        allocation = Allocation(
            block.size, size, block.address, stream, self.tick, site, module, None, role
        )
        self.allocations.append(allocation)
        return block, allocation

    def _note_segment(self, address: int, size: int, stream: int) -> None:
        self.segments.append(SegmentChange(self.tick + 1, address, size, stream))
        self._peak_reserved = max(self._peak_reserved, self.allocator.reserved)

    def _complaint(self, tried: int) -> str:
        # Libraries recognise the error by its first words.
        allocated, reserved = self.allocator.allocated, self.allocator.reserved
        return (
            f"CUDA out of memory. Tried to allocate {format_size(tried)}. The simulated GPU has "
            f"{format_size(self.total)}, of which {format_size(self.free_bytes())} is free, "
            f"{format_size(allocated)} is allocated by PyTorch and "
            f"{format_size(reserved - allocated)} is reserved but unallocated."
        )
