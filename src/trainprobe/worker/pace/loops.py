"""Paces the user's own loops.

A loop that is thinned jumps to the iterations at which its own tests of its counter would turn out
in a new way, then to its last, and ends. The program goes on from there.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from torch.compiler import is_compiling

from trainprobe.records.site import Site
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import Extremes
from trainprobe.worker.pace.laps import Kind
from trainprobe.worker.pace.passes import Pass

Test = Callable[[int], Any]
Stop = tuple[dict[Kind, int], Any]  # the iterations to skip, and the item to run after them

_NOTHING = object()
_LIST_ITERATOR: type = type(iter([]))
_IDLE_PASSES = 64  # without a model, after which a loop is left alone
_SEARCH = 1 << 20  # iterations ahead
_VISITS = 8
_SPREAD = 6  # visits, among the epochs that are skipped
_idle: Counter[Site | None] = Counter()


def paced(iterable: Any, *tests: Test) -> Any:
    if is_compiling():
        return iterable
    watcher = current.watcher()
    if watcher is None or watcher.hooks.is_inside_step():
        return iterable
    site = watcher.places.site()
    if _idle[site] > _IDLE_PASSES:
        return iterable
    return _iterate(watcher, iterable, Pass("for", site, _length(_unwrap(iterable))), list(tests))


def forever() -> Any:
    """What a `while` loop iterates over."""
    return paced(itertools.repeat(None)) if not is_compiling() else itertools.repeat(None)


def _iterate(watcher: Watcher, iterable: Any, this: Pass, tests: list[Test]) -> Iterator[Any]:
    pacer, is_left = watcher.pacer, True
    pacer.begin(this)
    item: Any = None
    try:
        for item in iterable:
            if this.feeder is not None and this.feeder not in pacer.open:  # it goes on to another
                this.feeder.shell, this.feeder = None, None
            _enter(this, item, tests)
            yield item
            this.in_body = False
            if this.feeder is None:
                if pacer.lap(this) and pacer.should_cut(this):
                    break
                if this.at % 1024 == 0 and watcher.phases.history.is_full:
                    watcher.phases.split()
        if (this.feeder or this).cut:
            yield from _visit(watcher, this, _unwrap(iterable), item, tests)
        is_left = False
    finally:
        if this.in_body and this.feeder is None:
            this.at += 1
        this.in_body = False
        is_idle = this.family is None and this.feeder is None and pacer.work() == this.start
        _idle[this.site] = _idle[this.site] + 1 if is_idle else -(1 << 30)
        if current.watcher() is not None:
            if this.feeder is not None:
                this.feeder.shell = None
                if not is_left or this.feeder.cut:
                    pacer.end(this.feeder, is_left)
            pacer.end(this, is_left)


def _enter(this: Pass, item: Any, tests: list[Test]) -> None:
    value = item[0] if type(item) is tuple and item else item
    this.counter = value if type(value) is int else None
    this.in_body = True
    if tests and this.counter is not None:
        (this.feeder or this).lap_kind = _kind(tests, value)


def _kind(tests: list[Test], value: int) -> Kind:
    try:
        answers = [test(value) for test in tests]
    except Exception:  # one of them names something that is not there
        answers = [_answer(test, value) for test in tests]
    if not all(isinstance(answer, int) for answer in answers):  # such as a tensor
        tests[:] = [t for t, answer in zip(tests, answers, strict=True) if isinstance(answer, int)]
        return _kind(tests, value)
    return tuple(map(bool, answers))


def _answer(test: Test, value: int) -> Any:
    try:
        return test(value)
    except Exception:
        return False


def _visit(
    watcher: Watcher, this: Pass, source: Any, last: Any, tests: list[Test]
) -> Iterator[Any]:
    pacer, counted = watcher.pacer, this.feeder or this
    with watcher.device.clock.paused():
        stops = _stops(this, counted, source, last, tests)
    for skipped, item in stops:
        pacer.skip(counted, skipped)
        if item is not _NOTHING:
            _enter(this, item, tests)
            yield item
            this.in_body = False
            pacer.lap(counted)


def _stops(this: Pass, counted: Pass, source: Any, last: Any, tests: list[Test]) -> list[Stop]:
    left = counted.remaining
    if isinstance(source, list | tuple) and left and type(last) is not int:
        return _largest(source[len(source) - left :], last, counted.lap_kind)
    is_enumerated = type(last) is tuple
    if this.counter is None or not (is_enumerated or isinstance(source, range | itertools.count)):
        return []
    step = source.step if isinstance(source, range) and not is_enumerated else 1
    if is_enumerated and this.feeder is None:  # its other values would be stale
        return []
    rest = range(
        this.counter + step, this.counter + step * (1 + (_SEARCH if left is None else left)), step
    )
    kinds = [_kind(tests, value) for value in rest[:_SEARCH]] if tests else []
    seen = {*counted.lap_times.warm, *counted.lap_times.cold}
    firsts = {kind: i for i, kind in reversed(list(enumerate(kinds))) if kind not in seen}
    chosen = set(sorted(firsts.values())[:_VISITS])
    if left and this.feeder is None:
        spread = range(left - 1, 0, -max(left // _SPREAD, 1)) if this.is_outer else [left - 1]
        chosen.update(spread)
    stops: list[Stop] = []
    done = 0
    for index in [*sorted(chosen), *([left] if left else [])]:
        item = (
            _NOTHING
            if index == left
            else (rest[index], *last[1:])
            if is_enumerated
            else rest[index]
        )
        stops.append((_count(kinds, done, index, counted.lap_kind), item))
        done = index + 1
    return stops


def _count(kinds: list[Kind], start: int, stop: int, usual: Kind) -> dict[Kind, int]:
    """Beyond those that were looked at, iterations are taken to be mixed in the same way."""
    counts, unseen = Counter(kinds[start:stop]), stop - max(min(stop, len(kinds)), start)
    if unseen > 0:
        for kind, count in Counter(kinds).items():
            counts[kind] += unseen * count // len(kinds)
        counts[usual] += stop - start - counts.total()
    return counts


def _largest(rest: Sequence[Any], last: Any, kind: Kind) -> list[Stop]:
    """Of a list of batches, those that are larger than the last one run."""
    is_enumerated = type(last) is tuple and len(last) == 2 and type(last[0]) is int
    extremes = Extremes()
    extremes.add(last[1] if is_enumerated else last)
    for index, batch in enumerate(rest):
        extremes.add(batch, lambda: index)  # noqa: B023
    stops: list[Stop] = []
    done = 0
    for index in sorted(extremes.unseen()):
        item = (last[0] + 1 + index, rest[index]) if is_enumerated else rest[index]
        stops.append(({kind: index - done}, item))
        done = index + 1
    return stops


def _unwrap(iterable: Any) -> Any:
    """Look through progress bars and enumerate()."""
    while True:
        if type(iterable).__module__.startswith("tqdm"):
            iterable = iterable.iterable
        elif type(iterable) is enumerate:
            iterable = iterable.__reduce__()[1][0]
        elif type(iterable) is _LIST_ITERATOR and (whole := iterable.__reduce__()[1][0]):
            return whole
        else:
            return iterable


def _length(source: Any) -> int | None:
    if isinstance(source, range | list | tuple | dict) or _is_builtin_iterator(source):
        return operator.length_hint(source) if not isinstance(source, Sized) else len(source)
    return None


def _is_builtin_iterator(source: Any) -> bool:
    return type(source).__module__ == "builtins" and hasattr(source, "__length_hint__")
