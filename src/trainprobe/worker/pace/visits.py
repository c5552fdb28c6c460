"""The iterations that a thinned loop still runs.

It jumps to those at which the program's tests of its counters would turn out in a new way, then
to its last, and ends. The program goes on from there.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

from trainprobe.worker.pace import counters
from trainprobe.worker.pace.batches import Extremes
from trainprobe.worker.pace.passes import Pass
from trainprobe.worker.pace.tally import Tally

Test = Callable[[int], Any]  # of the loop's own variable
Answers = tuple[bool, ...]

_LIST_ITERATOR: type = type(iter([]))
_COUNTS = (type(iter(range(0))), itertools.count)
_SEARCH = 1 << 20  # iterations ahead
_VISITS = 8


def answers(tests: list[Test], value: int) -> Answers:
    try:
        found = [test(value) for test in tests]
    except Exception:  # one of them names something that is not there
        found = [_answer(test, value) for test in tests]
    if not all(isinstance(answer, int) for answer in found):  # such as a tensor
        tests[:] = [t for t, answer in zip(tests, found, strict=True) if isinstance(answer, int)]
        return answers(tests, value)
    return tuple(map(bool, found))


def _answers_ahead(tests: list[Test], numbers: Sequence[int]) -> list[Answers]:
    """One test at a time, which is several times quicker for a million iterations."""
    with counters.unheard():
        try:
            return list(zip(*[list(map(bool, map(t, numbers))) for t in tests], strict=True))
        except Exception:
            return [answers(tests, number) for number in numbers]


def _answer(test: Test, value: int) -> Any:
    try:
        return test(value)
    except Exception:
        return False


class Visits:
    """Iterations are counted from the first that the loop has not run."""

    def __init__(self, this: Pass, iterable: Any, rest: Any, last: Any, tests: list[Test]) -> None:
        """`rest` is the iterator of `iterable`, and `last` is the item that it gave last."""
        source = unwrap(iterable)[0]
        self._this, self._counted = this, this.feeder or this
        self._source, self._rest, self._last = source, rest, last
        self._left = self._counted.remaining
        self._is_numbered = is_numbered(iterable)
        self._is_range = type(last) is int and isinstance(source, range | itertools.count)
        self._own = last[1] if self._is_numbered and len(last) == 2 else last
        self._is_loaders = this.feeder is not None and this.feeder.last_given == id(self._own)
        self._first = this.counter or 0
        self._stride = source.step if isinstance(source, range) and self._is_range else 1
        self._kinds: list[Answers] = []
        if tests and this.counter is not None and (self._is_numbered or self._is_indexed):
            count = min(_SEARCH, _SEARCH if self._left is None else self._left)
            self._kinds = _answers_ahead(tests, self._numbers(count))
        self._planned = sorted(self._plan(), reverse=True)

    def items(self, tally: Tally) -> Iterator[Any]:
        """The loop's items. The caller runs an iteration for each, and notes its end."""
        done, counted = 0, self._counted
        while window := self._next(done):
            try:
                for index in window:
                    item = self._item(index)
                    tally.skip(counted, self._count(done, index))
                    done = index + 1
                    yield item
                    self._again_if_it_keeps_memory(index)
            except StopIteration:
                return
        if self._left:
            tally.skip(counted, self._count(done, self._left))

    def _plan(self) -> set[int]:
        counted, left = self._counted, self._left
        firsts = {kind: index for index, kind in reversed(list(enumerate(self._kinds)))}
        new = sorted(index for kind, index in firsts.items() if kind not in counted.answered)
        chosen = set(new[:_VISITS])
        is_sequence = self._is_listed and isinstance(self._source, list | tuple)
        if left and is_sequence and not counted.is_in_lockstep:
            chosen.update(_largest(self._source[len(self._source) - left :], self._own))
        if left and self._is_indexed:
            chosen.update(range(left - 1, 0, -max(left // counted.spread, 1)))
        if left and counted.forecast and counted.forecast.has_counters:
            chosen.update(range(max(left - 2 + counted.is_outer, 0), left))
        return chosen

    def _again_if_it_keeps_memory(self, index: int) -> None:
        """Rare work has to be seen several times before what it leaves can be projected."""
        counted = self._counted
        if counted.is_in_lockstep or not (counted.family and counted.family.leftovers.is_unsure):
            return
        if any(counted.answers) and counted.answers in (rest := self._kinds[index + 1 :]):
            self._planned = sorted({*self._planned, index + 1 + rest.index(counted.answers)})[::-1]
        if counted.forecast:
            counted.forecast.visit_again()

    def _next(self, done: int) -> range | None:
        forecast, end = self._counted.forecast, _SEARCH << 20 if self._left is None else self._left
        while self._planned and self._planned[-1] < done:
            self._planned.pop()
        planned = self._planned[-1] if self._planned else end
        if forecast and (found := forecast.next_visit(self._counted.at)):
            window, comparison = found
            if done + window.start < min(planned + 1, end):
                forecast.visited(comparison)
                return range(done + window.start, min(done + window.stop, end))
        return range(planned, planned + 1) if self._planned else None

    @property
    def _is_listed(self) -> bool:
        return is_listed(self._source) and self._left is not None

    @property
    def _is_indexed(self) -> bool:
        """Whether its items are integers that can be looked up."""
        return self._is_range or (self._is_listed and isinstance(self._own, Integral))

    def _number(self, index: int) -> int:
        if self._is_listed and not self._is_numbered:
            return self._source[index - (self._left or 0)]
        return self._first + self._stride * (index + 1)

    def _numbers(self, count: int) -> Sequence[int]:
        if self._is_listed and not self._is_numbered:
            return [int(self._number(index)) for index in range(count)]
        return range(self._number(0), self._number(count), self._stride)

    def _item(self, index: int) -> Any:
        feeder = self._this.feeder
        if self._is_range:
            return self._number(index)
        if self._is_listed:
            own = self._source[index - (self._left or 0)]
        elif self._is_loaders and feeder and feeder.fresh:
            own = feeder.fresh()
        else:  # a loader has ended whatever stands between it and the loop
            item = self._last if feeder else next(self._rest)
            return (self._number(index), *item[1:]) if self._is_numbered else item
        return (self._number(index), own) if self._is_numbered else own

    def _count(self, start: int, stop: int) -> dict[Answers, int]:
        """Beyond those that were looked at, iterations are taken to be mixed in the same way."""
        kinds = self._kinds
        counts, unseen = Counter(kinds[start:stop]), stop - max(min(stop, len(kinds)), start)
        if unseen > 0:
            for kind, count in Counter(kinds).items():
                counts[kind] += unseen * count // len(kinds)
            counts[self._counted.answers] += stop - start - counts.total()
        return counts


def _largest(rest: Sequence[Any], last: Any) -> list[int]:
    """Of a list of batches or of sizes, those that are larger than the last one run."""
    if type(last) is int:
        return [max(range(len(rest)), key=lambda i: rest[i] if type(rest[i]) is int else 0)]
    extremes = Extremes()
    extremes.add(last)
    for index, batch in enumerate(rest):
        extremes.add(batch, lambda: index)  # noqa: B023
    return extremes.unseen()


def is_listed(source: Any) -> bool:
    """A list, an array or a tensor."""
    is_array = hasattr(type(source), "__dlpack__") and not getattr(source, "is_nested", False)
    return isinstance(source, list | tuple) or (is_array and source.ndim > 0)


def is_numbered(iterable: Any) -> bool:
    """Whether its items begin with a count, from `enumerate` or from `zip(range(n), ...)`."""
    source, is_enumerated = unwrap(iterable)
    counts = source.__reduce__()[1][:1] if type(source) is zip else ()
    return is_enumerated or any(type(count) in _COUNTS for count in counts)


def unwrap(iterable: Any) -> tuple[Any, bool]:
    """What is within progress bars and enumerate(), and whether it was enumerated."""
    is_enumerated = False
    while True:
        if type(iterable).__module__.startswith("tqdm"):
            iterable = iterable.iterable
        elif type(iterable) is enumerate and not is_enumerated:
            iterable, is_enumerated = iterable.__reduce__()[1][0], True
        elif type(iterable) is _LIST_ITERATOR and (whole := iterable.__reduce__()[1][0]):
            return whole, is_enumerated
        else:
            return iterable, is_enumerated
