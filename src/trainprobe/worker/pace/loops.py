"""Paces the user's own loops."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sized
from numbers import Integral
from typing import Any

from torch.compiler import is_compiling

from trainprobe.records.site import Site
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.passes import Pass
from trainprobe.worker.pace.visits import Test, Visits, answers, is_listed, is_numbered, unwrap

_IDLE_PASSES = 64  # without a model, after which a loop is left alone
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
    length = _length(unwrap(iterable)[0])
    return _iterate(watcher, iterable, Pass("for", site, length), list(tests))


def forever() -> Any:
    """What a `while` loop iterates over."""
    return paced(itertools.repeat(None)) if not is_compiling() else itertools.repeat(None)


def _iterate(watcher: Watcher, iterable: Any, this: Pass, tests: list[Test]) -> Iterator[Any]:
    pacer, is_left = watcher.pacer, True
    pacer.begin(this)
    item: Any = None
    try:
        for item in (rest := iter(iterable)):
            if this.feeder and (this.feeder.fresh or this.feeder not in pacer.open):
                _take_over(watcher, this, this.feeder)
            if this.skipped and is_numbered(iterable):
                item = (item[0] + this.skipped, *item[1:])
            _enter(this, item, tests)
            yield item
            this.in_body = False
            if this.feeder is None:
                if pacer.lap(this) and pacer.should_cut(this):
                    break
                if this.at % 1024 == 0 and watcher.phases.history.is_full:
                    watcher.phases.split()
        if (this.feeder or this).cut:
            with watcher.device.clock.paused():
                visits = Visits(this, iterable, rest, item, tests)
            yield from _visit(watcher, this, visits, tests)
        is_left = False
    finally:
        if this.in_body and this.feeder is None:
            this.at += 1
        this.in_body = False
        is_idle = this.family is None and this.feeder is None and pacer.work() == this.start
        _idle[this.site] = _idle[this.site] + 1 if is_idle else -(1 << 30)
        if current.watcher() is not None:
            if this.feeder is not None:
                this.feeder.shell = this.feeder.fresh = None
                if not is_left or this.feeder.cut:
                    pacer.end(this.feeder, is_left)
            pacer.end(this, is_left)


def _take_over(watcher: Watcher, this: Pass, feeder: Pass) -> None:
    """The loop goes on after its loader's pass, so from here it counts its own iterations."""
    watcher.pacer.end(feeder)
    feeder.shell = feeder.fresh = this.feeder = None
    this.at, this.skipped, this.mark = feeder.at, feeder.skipped, watcher.device.clock.times.copy()


def _enter(this: Pass, item: Any, tests: list[Test]) -> None:
    value = item[0] if type(item) is tuple and item else item
    this.counter = int(value) if isinstance(value, Integral) else None
    this.in_body = True
    if tests and this.counter is not None:
        (this.feeder or this).answers = answers(tests, this.counter)


def _visit(watcher: Watcher, this: Pass, visits: Visits, tests: list[Test]) -> Iterator[Any]:
    for item in visits.items(watcher.pacer):
        _enter(this, item, tests)
        yield item
        this.in_body = False
        watcher.pacer.lap(this.feeder or this)


def _length(source: Any) -> int | None:
    if type(source) is zip:
        lengths = map(_length, source.__reduce__()[1])
        return min((length for length in lengths if length is not None), default=None)
    if isinstance(source, range | dict) or is_listed(source) or _is_builtin_iterator(source):
        return operator.length_hint(source) if not isinstance(source, Sized) else len(source)
    return None


def _is_builtin_iterator(source: Any) -> bool:
    return type(source).__module__ == "builtins" and hasattr(source, "__length_hint__")
