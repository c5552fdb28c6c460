"""Which sizes a search may choose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainprobe.commands.search import reach
from trainprobe.errors import UsageError


@dataclass(frozen=True)
class Limits:
    """Raises UsageError."""

    min: int = 1
    max: int | None = None
    multiple_of: int = 1
    fraction: float = 1.0
    effective: int | None = None  # only its divisors, each run with accumulation

    def __post_init__(self) -> None:
        counts = {
            "--min": self.min,
            "--max": self.max,
            "--multiple-of": self.multiple_of,
            "--effective-batch": self.effective,
        }
        for flag, count in counts.items():
            whole = isinstance(count, int) and not isinstance(count, bool)
            if count is not None and not (whole and 0 < count < 2**40):
                raise UsageError(f"{flag} is a whole number above 0, not {count!r}.")
        if not 0 < self.fraction <= 1:
            raise UsageError("--fraction is above 0 and at most 1, as in --fraction 0.6.")
        if not self.sizes():
            given = ", ".join(f"{flag} {n}" for flag, n in counts.items() if n not in (None, 1))
            raise UsageError(f"No size meets all of {given}. Loosen one.")

    def sizes(self) -> Sequence[int]:
        step = self.multiple_of
        allowed = range(-(-self.min // step) * step, (self.max or reach.LARGEST) + 1, step)
        if (total := self.effective) is None:
            return allowed
        small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
        return sorted(n for n in {*small, *(total // n for n in small)} if n in allowed)
