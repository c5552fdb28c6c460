"""What the iterations of a loop take, so that those which are skipped can be counted."""

import functools
import math

from trainprobe.records.loops import Times, no_times, plus

Kind = frozenset[object]  # the tests of the program's counters that hold in an iteration

_ALIKE = 1.3


@functools.lru_cache
def kind_of(answers: tuple[bool, ...]) -> Kind:
    """From an iteration's answers to the tests of the loop's own variable."""
    return frozenset([position for position, holds in enumerate(answers) if holds])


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

    def mean(self, kind: Kind, ignored: Kind) -> Times:
        """A kind that has not been seen goes by the commonest of those that are most like it."""
        sums: dict[Kind, tuple[Times, int]] = {}
        for each, (times, count) in self.warm.items():
            total, before = sums.get(each - ignored) or (no_times(), 0)
            sums[each - ignored] = plus(total, times), before + count
        if kind not in sums and (kind in self.cold or not sums):
            return self.cold.get(kind) or next(iter(self.cold.values()))
        total, count = sums[min(sums, key=lambda each: (len(each ^ kind), -sums[each][1]))]
        return plus(no_times(), total, 1 / count)
