"""The numbers that the user's code adds to and compares, such as `step += 1` and `step > 5000`.

They are followed by their values, whatever they are called and wherever they are kept.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling

_TURNS = 256  # after which a number counts nothing, and following it would only cost time
_MEMBERS = 256
_CONTAINERS = (list, tuple, set, frozenset, dict)
LEFT, DIVISOR, RIGHT = range(3)


class Gauge:
    """A number at one place in the code."""

    __slots__ = ("changes", "step", "turns", "value")

    def __init__(self, value: Any = None) -> None:
        self.value = value
        self.step: float = 0  # its last change
        self.changes = 0
        self.turns = 0  # times that it went the other way, or was set anew

    def see(self, value: float) -> None:
        if self.value is not None and (step := value - self.value):
            self.turns += step * self.step < 0
            self.step, self.changes = step, self.changes + 1
        self.value = value


class Counter(Gauge):
    """Its value is the real run's, which the program's is short of by what it is owed."""

    __slots__ = ("_expected", "_owed", "_sign")

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign = sign
        self._expected: int | None = None
        self._owed = 0.0

    def advance(self, amount: float) -> None:
        """Skipped iterations would have changed it by this much."""
        self._owed += amount
        self.value += amount

    def add(self, before: int, amount: int) -> int:
        """What the program is to add, or take away, in place of `amount`."""
        if before != self._expected:
            self.turns, self._owed = self.turns + 1, 0.0
        self.step = change = self._sign * amount
        if self._owed and change:
            times = max(round(self._owed / change), 0)
            self._owed -= times * change
            amount += times * amount
        self._expected = before + self._sign * amount
        self.value, self.changes = self._expected + self._owed, self.changes + bool(amount)
        return amount


class Comparison:
    """`left == right`, or `left % divisor == right`, with any such operators."""

    def __init__(self, test: str, arithmetic: str, constants: dict[int, Any]) -> None:
        """The operators are given by their names in the module `operator`."""
        self.arithmetic = arithmetic
        self.operands = [Gauge(constants.get(slot)) for slot in (LEFT, DIVISOR, RIGHT)]
        self.is_membership = test == "contains"
        self.outcome = False
        self.outcomes = [0, 0]  # how often it was false, and true
        self.is_off = False
        self._test: Callable[[Any, Any], bool] = getattr(operator, test)
        self._divide = getattr(operator, arithmetic) if arithmetic else None
        slots = (LEFT, DIVISOR, RIGHT) if arithmetic else (LEFT, RIGHT)
        self._last = max(slot for slot in slots if slot not in constants)

    def see(self, slot: int, value: Any) -> None:
        gauge = self.operands[slot]
        if self.is_membership and slot == RIGHT:
            gauge.value = _members(value)
        elif type(value) is int or type(value) is float:
            gauge.see(value)
        else:
            gauge.value = None
        self.is_off = gauge.value is None or gauge.turns > _TURNS
        if slot == self._last and not self.is_off:
            self.outcome = self.holds(self.operands[LEFT].value, self.operands[RIGHT].value)
            self.outcomes[self.outcome] += 1

    def holds(self, left: Any, right: Any) -> bool:
        divisor = self.operands[DIVISOR].value
        if left is None or right is None or (self._divide and not divisor):
            return False
        left = self._divide(left, divisor) if self._divide else left
        return left in right if self.is_membership else self._test(left, right)


counters: list[Counter] = []
comparisons: list[Comparison] = []
_has_begun = False


def begin() -> None:
    """The program has reached its model."""
    global _has_begun
    _has_begun = True


@contextmanager
def unheard() -> Iterator[None]:
    """While tests are tried on numbers that the program has not come to."""
    global _has_begun
    before, _has_begun = _has_begun, False
    try:
        yield
    finally:
        _has_begun = before


def added(number: int, before: Any, amount: Any) -> Any:
    if (
        is_dynamo_compiling()
        or not _has_begun
        or type(before) is not int
        or type(amount) is not int
    ):
        return amount
    counter = counters[number]
    return amount if counter.turns > _TURNS else counter.add(before, amount)


def noted(number: int, slot: int, value: Any) -> Any:
    if not is_dynamo_compiling() and _has_begun and not comparisons[number].is_off:
        comparisons[number].see(slot, value)
    return value


def _members(value: Any) -> Any:
    if type(value) is range:
        return value
    if isinstance(value, _CONTAINERS) and len(value) <= _MEMBERS:
        return frozenset([each for each in value if type(each) is int])
    return None
