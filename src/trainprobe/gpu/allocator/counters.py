"""The running totals behind the memory statistics."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Counter:
    """A level, its high-water mark, and the sum of its rises."""

    current: int = 0
    peak: int = 0
    total: int = 0

    def change(self, amount: int) -> None:
        self.current += amount
        self.total += max(amount, 0)
        self.peak = max(self.peak, self.current)


@dataclass(slots=True)
class Usage:
    """The totals of the small or the large pools.

    Those that change on every allocation are plain fields, because a call costs too much there.
    """

    count: int = 0
    peak_count: int = 0
    total_count: int = 0
    size: int = 0
    peak_size: int = 0
    total_size: int = 0
    requested: int = 0
    peak_requested: int = 0
    total_requested: int = 0
    segments: Counter = field(default_factory=Counter)
    reserved: Counter = field(default_factory=Counter)

    def reset_peaks(self) -> None:
        self.peak_count = self.count
        self.peak_size = self.size
        self.peak_requested = self.requested
        self.segments.peak = self.segments.current
        self.reserved.peak = self.reserved.current
