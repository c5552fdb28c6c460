"""Where the program's counters would stand in the iterations that a thinned loop skips."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainprobe.worker.pace import counters
from trainprobe.worker.pace.counters import DIVISOR, LEFT, RIGHT, Comparison, Gauge

_UNEVEN = 0.2  # by which a number may stray from its line, as a clock does
_VISITS = 10  # for one comparison in one loop
_WIDEST = 128  # iterations on either side of one that is visited
_PERIODS = 64
_LONGEST = 100_000  # iterations, of a period that is gone through


class Mark(NamedTuple):
    value: float
    changes: int
    turns: int


class Rate(NamedTuple):
    gain: float  # in an iteration
    changes: float
    laps: int  # that showed it


@dataclass
class Habits:
    """What all passes of a loop have shown."""

    rates: dict[Gauge, Rate] = field(default_factory=dict)
    each_lap: list[Comparison] | None = None  # made once in an iteration, of a number that moves
    due: set[Comparison] = field(default_factory=set)  # periodic ones that are to be seen holding
    visits: Counter[Comparison] = field(default_factory=Counter)


class Marks:
    """The numbers as they stood after 1, 2, 4, ... iterations of a pass. The last three stay."""

    def __init__(self) -> None:
        self._taken: deque[tuple[int, dict[Gauge, Mark]]] = deque(maxlen=3)
        self._made: dict[Comparison, int] = {}

    def lap(self, laps: int, at: int, habits: Habits) -> None:
        if laps & (laps - 1):
            return
        self._taken.append((at, {g: Mark(g.value, g.changes, g.turns) for g in _gauges()}))
        if habits.each_lap is None and laps == 1:
            self._made = {each: sum(each.outcomes) for each in counters.comparisons}
        elif habits.each_lap is None:
            once = (each for each, made in self._made.items() if sum(each.outcomes) == made + 1)
            habits.each_lap = [each for each in once if any(map(self._has_moved, each.operands))]

    def rates(self, at: int, habits: Habits) -> dict[Gauge, Rate]:
        """Of those that move along a line. A short pass goes by a longer one before it."""
        if len(self._taken) < 2 or at <= self._taken[0][0]:
            return {}
        (start, first), (middle, second) = self._taken[0], self._taken[1]
        found, laps = {}, at - start
        for gauge, mark in first.items():
            if gauge not in second or gauge.value is None or gauge.turns != mark.turns:
                continue
            gain, changes = gauge.value - mark.value, gauge.changes - mark.changes
            expected = gain * (middle - start) / laps
            leeway = _UNEVEN * abs(expected) + abs(gain) / max(changes, 1) * (changes < laps)
            known = habits.rates.get(gauge)
            if changes and known and known.laps > laps:
                found[gauge] = known
            elif changes > 1 and abs(second[gauge].value - mark.value - expected) <= leeway:
                found[gauge] = Rate(gain / laps, changes / laps, laps)
        habits.rates |= found
        return found

    def _has_moved(self, gauge: Gauge) -> bool:
        mark = self._taken[0][1].get(gauge)
        return mark is not None and type(gauge.value) is int and gauge.value != mark.value


def _gauges() -> Iterator[Gauge]:
    live = (each for each in counters.comparisons if not each.is_off)
    for gauge in (*counters.counters, *(gauge for each in live for gauge in each.operands)):
        if type(gauge.value) in (int, float):
            yield gauge


class Forecast:
    """Made when a pass is cut, after `at` iterations."""

    def __init__(self, rates: dict[Gauge, Rate], at: int, habits: Habits) -> None:
        self._rates, self._at, self._habits = rates, at, habits
        self._began = {gauge: Mark(gauge.value, gauge.changes, gauge.turns) for gauge in rates}
        self._counters = [gauge for gauge in rates if isinstance(gauge, counters.Counter)]
        self._moving: dict[Comparison, int] = {}  # with the operand that moves
        for each in counters.comparisons:
            slots = [LEFT] if each.arithmetic or each.is_membership else [LEFT, RIGHT]
            if found := [slot for slot in slots if each.operands[slot] in rates]:
                self._moving[each] = max(found, key=lambda s: rates[each.operands[s]].changes)
        periodic = (each for each in self._moving if each.arithmetic == "mod")
        habits.due.update(each for each in periodic if min(each.outcomes) < 2)

    @property
    def has_counters(self) -> bool:
        return bool(self._counters)

    @property
    def foreseen(self) -> list[Comparison]:
        """Those that are made in each iteration, with an outcome that can be worked out."""
        return [each for each in self._habits.each_lap or () if each in self._moving]

    def advance(self, count: int) -> None:
        for counter in self._counters:
            if counter.turns == self._began[counter].turns:
                counter.advance(self._rates[counter].gain * count)

    def next_visit(self, at: int) -> tuple[range, Comparison] | None:
        """The iterations, counted from the next, in which a comparison turns out in a new way."""
        wanted = (
            each
            for each in self._moving
            if not each.is_off and self._habits.visits[each] < _VISITS
            if each.arithmetic != "mod" or each in self._habits.due
        )
        found = [(laps, each) for each in wanted if (laps := self._until(each, at)) is not None]
        if not found:
            return None
        laps, each = min(found, key=lambda pair: pair[0])
        # One iteration gives the counter what it is owed, and a test may come before or after.
        changes = self._rates[each.operands[self._moving[each]]].changes
        width = 0 if changes > 2 else 1 if changes > 0.9 else min(math.ceil(2 / changes), _WIDEST)
        return range(max(laps - 1 - width, 0), laps + width), each

    def visited(self, comparison: Comparison) -> None:
        """Periodic work may be different on the far side of a threshold."""
        self._habits.visits[comparison] += 1
        if comparison.arithmetic == "mod":
            self._habits.due.discard(comparison)
        else:
            self._habits.due.update(each for each in self._moving if each.arithmetic == "mod")

    def visit_again(self) -> None:
        """The periodic work of the last iteration is wanted once more."""
        rare = (each for each in self._moving if each.outcomes[each.outcome] == min(each.outcomes))
        self._habits.due.update(each for each in rare if each.arithmetic == "mod")

    def shares(self, at: int, count: int) -> dict[frozenset[object], float]:
        """Of the next iterations, by the comparisons that would hold in them."""
        foreseen = self.foreseen
        periods = (self._period(each) for each in foreseen if each.arithmetic == "mod")
        period = min(max(periods, default=1), _LONGEST)
        wholes, rest = divmod(count, period)
        middle = at + 1 + wholes // 2 * period
        shares: dict[frozenset[object], float] = {}
        for lap in range(period if wholes else rest):
            kind = frozenset([each for each in foreseen if self._holds(each, middle + lap)])
            shares[kind] = shares.get(kind, 0) + (wholes + (lap < rest)) / count
        return shares

    def _period(self, each: Comparison) -> int:
        return max(round(abs(each.operands[DIVISOR].value or 1)), 1)

    def _value(self, gauge: Gauge, at: int) -> Any:
        """In the last of `at` iterations. The program's own may still be owed something."""
        if gauge not in self._rates or type(gauge.value) is not int:
            return gauge.value
        return self._began[gauge].value + round(self._rates[gauge].gain * (at - self._at))

    def _holds(self, each: Comparison, at: int) -> bool:
        left, _, right = each.operands
        return each.holds(self._value(left, at), self._value(right, at))

    def _until(self, each: Comparison, at: int) -> int | None:
        slot = self._moving[each]
        moving, other = each.operands[slot], each.operands[LEFT + RIGHT - slot].value
        if other is None or moving.turns != self._began[moving].turns:
            return None
        now, gain = self._value(moving, at), self._rates[moving].gain
        ahead = [(goal - now) / gain for goal in _goals(each, now, other, moving.step)]
        nearest = min((laps for laps in ahead if 0 < laps < math.inf), default=None)
        return None if nearest is None else math.ceil(nearest - 1e-6) or 1


def _goals(each: Comparison, now: float, other: Any, step: float) -> list[float]:
    """Values of the moving operand at which the comparison may turn."""
    divisor = each.operands[DIVISOR].value
    if each.arithmetic and not divisor:
        return []
    members = (
        list(other[: 1 << 10] if type(other) is range else other) if each.is_membership else [other]
    )
    if each.arithmetic != "mod":
        return [member * divisor if each.arithmetic else member for member in members]
    rare, start = each.outcomes[True] < each.outcomes[False], now - now % divisor
    residues = [residue for residue in (0, *members) if each.holds(residue, other) == rare]
    goals = [start + n * divisor + residue for n in range(_PERIODS) for residue in residues]
    # A counter that goes in strides reaches only some of them.
    return [goal for goal in goals if not (goal - now) % (step or 1)] or goals
