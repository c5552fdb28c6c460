"""What the iterations of a loop take, so that those which are skipped can be counted."""

import math
from collections.abc import Hashable

from trainprobe.records.loops import Times, no_times, plus

Kind = Hashable  # how an iteration answers the loop's tests of its counter

_ALIKE = 1.3


class LapTimes:
    def __init__(self) -> None:
        self.warm: dict[Kind, tuple[Times, int]] = {}  # the sum, and how many
        self.cold: dict[Kind, Times] = {}  # with workers starting and kernels loading
        self._quickest = math.inf

    def add(self, kind: Kind, times: Times, is_warm: bool) -> None:
        if not is_warm:
            self.cold[kind] = times
            return
        total, count = self.warm.get(kind) or (no_times(), 0)
        self.warm[kind] = plus(total, times), count + 1
        self._quickest = min(self._quickest, sum(times))

    def after(self, earlier: "LapTimes") -> "LapTimes":
        """With the earlier passes', if they are alike: those have seen more of what is rare."""
        ours, theirs = self._quickest, earlier._quickest
        if ours < math.inf and max(ours, theirs) > _ALIKE * min(ours, theirs):
            return self
        both = LapTimes()
        both.cold, both._quickest = earlier.cold | self.cold, min(ours, theirs)
        for kind, (times, count) in (*earlier.warm.items(), *self.warm.items()):
            total, before = both.warm.get(kind) or (no_times(), 0)
            both.warm[kind] = plus(total, times), before + count
        return both

    def mean(self, kind: Kind) -> Times:
        if kind not in self.warm and kind in self.cold:
            return self.cold[kind]
        commonest = max(self.warm.values(), key=lambda each: each[1], default=None)
        total, count = self.warm.get(kind) or commonest or (next(iter(self.cold.values())), 1)
        return plus(no_times(), total, 1 / count)
