"""Shortens the user's `for` loops.

Once a loop repeats itself, it jumps to the iterations at which its own `if` statements would
turn out differently, then to its last, and ends. The program goes on from there.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from typing import Any

from trainprobe.records.activity import Loop, Reading, Visit
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import shapes
from trainprobe.worker.pace.pacer import Pass

Condition = Callable[[int], Any]

_LONG_LIST = 32  # a shorter one lists experiments, which differ; a longer one lists batches
_SEARCH = 200_000
_VISITS = 8
_COUNTERS = (type(iter(range(0))), itertools.count)


def paced(iterable: Any, *conditions: Condition) -> Any:
    watcher = current.watcher()
    if watcher is None or watcher.hooks.is_inside_step():
        return iterable
    return _iterate(watcher, iterable, conditions)


def branch(test: Any) -> Any:
    """Note whether a branch that waits for a counter has been taken since training began."""
    watcher = current.watcher()
    if watcher is None or watcher.hooks.is_inside_step() or not watcher.activity.updates:
        return test
    site = str(watcher.places.site())
    taken = bool(test) or watcher.pacer.forces(site)
    watcher.activity.branches[site] = taken or watcher.activity.branches.get(site, False)
    return taken


def _iterate(watcher: Watcher, iterable: Any, conditions: Sequence[Condition]) -> Iterator[Any]:
    pacer = watcher.pacer
    source = _unwrap(iterable)
    this = pacer.begin(Loop("for", watcher.places.site(), _length(source), Reading()))
    first: int | None = None
    item: Any = None
    try:
        for count, item in enumerate(iterable):
            first = _counter(item) if count == 0 else first
            this.in_body = True
            yield item
            this.in_body = False
            if not pacer.lap(this):
                continue
            if this.loop.length is not None and pacer.shorten:
                pacer.went_round(this)
            if _can_cut(source) and watcher.between_steps() and pacer.should_cut(this):
                break
        with watcher.device.clock.paused() if this.loop.laps or this.feeder else nullcontext():
            later = _later_items(this, source, first, item, conditions)
        yield from _visit(watcher, this, later)
    finally:
        pacer.end(this)


def _visit(watcher: Watcher, this: Pass, items: Iterable[tuple[Any, float]]) -> Iterator[Any]:
    pacer = watcher.pacer
    for item, share in items:
        this.in_body = True
        begin = watcher.gauge.moment()
        yield item
        (this.feeder or this).loop.visits.append(Visit(begin, watcher.gauge.moment(), share))
        pacer.lap(this)
        pacer.went_round(this)


def _unwrap(iterable: Any) -> Any:
    """Look through progress bars and enumerate()."""
    while True:
        if type(iterable).__module__.startswith("tqdm"):
            iterable = iterable.iterable
        elif type(iterable) is enumerate:
            iterable = iterable.__reduce__()[1][0]
        else:
            return iterable


def _length(source: Any) -> int | None:
    if isinstance(source, range | list | tuple | dict) or _is_builtin_iterator(source):
        return operator.length_hint(source) if not isinstance(source, Sized) else len(source)
    return None


def _is_builtin_iterator(source: Any) -> bool:
    return type(source).__module__ == "builtins" and hasattr(source, "__length_hint__")


def _can_cut(source: Any) -> bool:
    if isinstance(source, (range, *_COUNTERS)):
        return True
    return isinstance(source, list | tuple) and len(source) > _LONG_LIST and _alike(source)


def _alike(items: Sequence[Any]) -> bool:
    """Whether these are batches of one shape, so that none of them needs more than the first."""
    first = shapes(items[0])
    return bool(first) and all(shapes(item) == first for item in items)


def _counter(item: Any) -> int | None:
    value = item[0] if type(item) is tuple and item else item
    return value if type(value) is int else None


def _later_items(
    this: Pass, source: Any, first: int | None, last: Any, conditions: Sequence[Condition]
) -> list[tuple[Any, float]]:
    """The iterations still worth running after a cut, and how much of the loop each stands for."""
    loop = (this.feeder or this).loop
    now = _counter(last)
    if not loop.cut or first is None or now is None or now == first:
        return []
    step = source.step if isinstance(source, range) else (1 if now > first else -1)
    whole = range(first, first + step * (loop.length or _SEARCH), step)
    if now not in whole:
        return []
    seen, rest = whole[1 : whole.index(now) + 1], whole[whole.index(now) + 1 :]
    visits = {value for test in conditions for value in _turning_points(test, seen, rest)}
    chosen = sorted(visits, key=whole.index)[:_VISITS]
    if rest and loop.length and not this.feeder and rest[-1] not in chosen:
        chosen.append(rest[-1])
    items = [(value, *last[1:]) if type(last) is tuple else value for value in chosen]
    return list(zip(items, _shares(conditions, chosen, seen, whole), strict=True))


def _shares(
    tests: Sequence[Condition], chosen: list[int], seen: range, whole: range
) -> list[float]:
    """For each chosen value, the share of iterations that answer the tests as only it has."""
    tests = [test for test in tests if _turning_points(test, seen, whole)]

    def answers(value: int) -> tuple[bool, ...]:
        return tuple(bool(test(value)) for test in tests)

    counted = whole[: _SEARCH if tests else 1]
    try:
        counts = Counter(map(answers, counted))
        for value in seen:
            del counts[answers(value)]
        return [counts.pop(answers(value), 0) / len(counted) for value in chosen]
    except Exception:
        return [0.0] * len(chosen)


def _turning_points(test: Condition, seen: range, rest: range) -> list[int]:
    """The first later value for which the test gives an answer that it has not given yet."""
    try:
        if not isinstance(test(seen[0]), int):
            return []
        answers = {bool(test(value)) for value in seen}
        later = (value for value in rest[:_SEARCH] if bool(test(value)) not in answers)
        return [] if len(answers) == 2 else list(itertools.islice(later, 1))
    except Exception:  # it names something that does not exist yet
        return []
