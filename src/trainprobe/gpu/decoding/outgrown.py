"""In a run without a limit, nothing makes the allocator give back what a cache has outgrown."""

from typing import Any

from trainprobe.gpu.device.card import card


def release_when_full() -> None:
    """From now on, empty the allocator's cache where the real card would have had to."""
    allocator: Any = card.ledger.allocator
    if allocator.capacity is not None or "malloc" in vars(allocator):
        return
    malloc, total, lean = allocator.malloc, card.ledger.total, 0

    def frugal(size: int, stream: int) -> Any:
        nonlocal lean
        if allocator.reserved > max(total, lean + lean // 50):
            allocator.empty_cache()
            lean = allocator.reserved
        return malloc(size, stream)

    allocator.malloc = frugal
