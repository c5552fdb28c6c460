"""Whether two modes differ, from rounds in which they ran in random order.

This is the sign test. If two modes are the same, the shuffle makes either one the faster of a
round with even odds, whatever the machine's noise and drift look like.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

FALSE_ALARMS = 0.01
FEWEST_ROUNDS = 8  # with fewer, even a clean sweep is likelier than FALSE_ALARMS

_NEGLIGIBLE = 1.01  # where memory happens to lie moves a time by this much


def versus(ours: Sequence[float], theirs: Sequence[float]) -> Literal["faster", "slower", "tie"]:
    """How our seconds stand against theirs, paired by round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=False)]
    needed = _wins_needed(len(ratios))
    if sum(ratio < 1 / _NEGLIGIBLE for ratio in ratios) >= needed:
        return "faster"
    return "slower" if sum(ratio > _NEGLIGIBLE for ratio in ratios) >= needed else "tie"


def quartiles(seconds: Sequence[float]) -> tuple[float, float, float]:
    if len(seconds) == 1:
        return seconds[0], seconds[0], seconds[0]
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return low, median, high


def _wins_needed(rounds: int) -> int:
    """The fewest wins that chance gives to either side with at most FALSE_ALARMS."""
    tail = 0
    for wins in range(rounds, -1, -1):
        tail += math.comb(rounds, wins)
        if 2 * tail / 2**rounds > FALSE_ALARMS:
            return wins + 1
    raise AssertionError("the whole distribution exceeds any threshold")
