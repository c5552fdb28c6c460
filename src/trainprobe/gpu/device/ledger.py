"""The card's memory: the simulated allocator, and the table of everything that it handed out."""

import os
from collections.abc import Callable
from typing import NoReturn

import torch

from trainprobe.gpu.allocator.blocks import Block
from trainprobe.gpu.allocator.caching import CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import MIB, AllocatorConfig
from trainprobe.gpu.device.backend import busy
from trainprobe.records.activity import Allocation, Reading, Role, SegmentChange
from trainprobe.records.site import Site
from trainprobe.units import format_size

Held = tuple[Block, Allocation]
Place = tuple[Site | None, str]  # the program's line, and the module being called


class Ledger:
    """Allocates, and remembers for whom."""

    def __init__(self, total: int, context: int, capped: bool, index: int = 0) -> None:
        self.index = index  # among the cards of this process
        self.is_replica = False  # nn.DataParallel copies a model to it
        self.total = total
        self.outside = context
        self.allocator = CachingAllocator(max(total - context, 0) if capped else None)
        self.allocator.on_segment = self._note_segment
        self.allocator.on_emptied = lambda: self.emptied.append(self.tick)
        self.emptied: list[int] = []
        self.allocations: list[Allocation] = []
        self.segments: list[SegmentChange] = []
        self.where: Callable[..., Place] = lambda frame=None: (None, "")
        self.on_failure: Callable[[int], None] = lambda tried: None
        self.configured = False
        self.tick = 0
        self.by_site: dict[Site | None, int] = {}  # live bytes
        # Levels count requested bytes, without the slack that depends on which block was free.
        self.held = 0
        self.owed = 0  # what the real run would hold beyond that, had no call been skipped
        self.high = 0  # the highest level since somebody last set this
        self.verified = 0  # the most held while nothing was owed
        self.highest = 0  # the same, with the levels that skipped calls would have reached
        self.review: Callable[[int], None] | None = None  # hears of a request above `highest`
        self.settle: Callable[[], None] = lambda: None  # takes what is owed
        self.refresh: Callable[[], None] = lambda: None  # brings `owed` up to date
        self.skips = 0
        self._slack = 0  # allocated less held, when `verified` was reached
        self._estimate = 0
        # Apart from the allocator's own peaks, which the program may reset.
        self._peak_allocated = self._peak_reserved = 0

    def configure(self) -> None:
        """Scripts set the variable at any time before their first tensor."""
        if not self.configured:
            self.allocator.config = AllocatorConfig.from_environment(os.environ)
            self.configured = True

    def take(self, size: int, stream: int, role: Role = "", place: Place | None = None) -> Held:
        """Allocate, or raise as CUDA does."""
        try:
            return self._take(size, stream, role, place)
        except OutOfMemory as error:
            tried = error.tried
        self.fail(tried)

    def fail(self, tried: int) -> NoReturn:
        self.on_failure(tried)
        raise torch.OutOfMemoryError(self._complaint(tried))

    def claim(self, rise: int) -> None:
        """A skipped call would have gone this far above the present level."""
        self.skips += 1
        level = self.held + self.owed + rise
        if self.allocator.capacity is not None and level > self.allocator.capacity:
            self.settle()
            self.fail(rise)
        self._reach(level)

    def leeway(self) -> int:
        """How much more may be held before what was seen in full is run in full again."""
        capacity = self.allocator.capacity
        free = self.verified if capacity is None else capacity - self.allocator.reserved
        return max(MIB, self.verified // 500, min(self.verified // 20, free // 2))

    def take_if_free(self, size: int, stream: int) -> Held | None:
        """Allocate a workspace that its kernel can do without."""
        try:
            held = self._take(size, stream, "workspace")
        except OutOfMemory:
            return None
        held[1].is_optional = True
        return held

    def give_back(self, held: Held) -> None:
        block, allocation = held
        self.tick += 1
        allocation.died = self.tick
        size = (allocation.requested + 511) & -512
        self.held -= size
        self.by_site[allocation.site] -= size
        self.allocator.free(block)

    def take_outside(self, size: int) -> None:
        """Count memory that a library takes from the driver, past the caching allocator."""
        self.outside += size
        if self.allocator.capacity is not None:
            self.allocator.capacity = max(self.allocator.capacity - size, 0)

    def free_bytes(self) -> int:
        return max(self.total - self.outside - self.allocator.reserved, 0)

    def read(self) -> Reading:
        """The present figures. Starts the peaks afresh."""
        allocated, reserved = self.allocator.allocated, self.allocator.reserved
        peaks = self._peak_allocated, max(self._peak_reserved, reserved)
        estimate = self._estimate and self._estimate + self._slack
        self._peak_allocated = 0 if self.owed else allocated
        self._peak_reserved, self._estimate = reserved, 0
        held, skips = self.held + self.owed, self.skips
        return Reading(
            allocated + self.owed, reserved, *peaks, self.outside, held, estimate, skips, self.tick
        )

    def _take(self, size: int, stream: int, role: Role, place: Place | None = None) -> Held:
        allocator, rounded = self.allocator, (size + 511) & -512
        if not self.configured:
            self.configure()
        if self.review is not None and self.held + self.owed + rounded > self.highest:
            self.review(rounded)
        try:
            block = allocator.malloc(size, stream)
        except OutOfMemory:
            if self.review is None:
                raise
            self.settle()
            block = allocator.malloc(size, stream)
        self.tick += 1
        self.held = held = self.held + rounded
        if self.owed:
            self._reach(held + self.owed)
        else:
            if held > self.high:
                self.high = held
            if allocator.allocated > self._peak_allocated:
                self._peak_allocated = allocator.allocated
            if held > self.verified:
                self.verified, self._slack = held, allocator.allocated - held
                self.highest = max(self.highest, held)
        site, module = place or busy.place or self._place()
        self.by_site[site] = self.by_site.get(site, 0) + rounded
        allocation = Allocation(
            block.size, size, block.address, stream, self.tick, site, module, None, role
        )
        self.allocations.append(allocation)
        return block, allocation

    def _place(self) -> Place:
        """Found once for each kernel, however many blocks it takes."""
        place = self.where(busy.caller)
        if busy.caller is not None:
            busy.place = place
        return place

    def _reach(self, level: int) -> None:
        if level > self.high:
            self.high = level
        if level > self._estimate:
            self._estimate = level
            self.highest = max(self.highest, level)
        if level > self.allocator.peak_allocated:  # which the program may ask for
            self.allocator.peak_allocated = level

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
