"""Makes each pass over a data loader a loop that can be thinned, keeping its `len`."""

import itertools
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from trainprobe.records.loops import Loop
from trainprobe.worker.hooks.loaders import wrap_iterators
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import Extremes, length_of
from trainprobe.worker.pace.budget import Budget
from trainprobe.worker.pace.passes import Pass
from trainprobe.worker.pace.reading import Readers

_SCAN = 0.5  # of the time limit, for all loaders together
_GLANCE = 0.1  # when no batch has differed yet
_EXTRAS = 2  # of the largest batches, on real ranks
_READ_AHEAD = 8  # batches, at the most, by a subclass
_WAITS = 32


def install(watcher: Watcher) -> None:
    readers = Readers(watcher)
    scanned: set[object] = set()

    def outermost(loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
        if current.watcher() is None:
            return start()
        return Paced(watcher, readers, loader, start, scanned)

    wrap_iterators(readers.open, outermost)


class Paced:
    """Stands in for the iterator that the program sees."""

    def __init__(
        self,
        watcher: Watcher,
        readers: Readers,
        loader: DataLoader[Any],
        start: Callable[[], Any],
        scanned: set[object],
    ) -> None:
        self._watcher, self._readers, self._start = watcher, readers, start
        self._pacer, self._scanned = watcher.pacer, scanned
        self._extremes = Extremes()
        self._given = 0
        self._laps: dict[Pass, int] = {}
        self._queue: list[Any] | None = None  # what is left to give, once the pass is cut
        self._short: Any = None  # its last batch, if that is among them
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        facts = _Facts(length_of(loader.dataset), size, loader.num_workers)
        source = type(loader.dataset), facts.samples, size, type(loader.sampler)
        this = Pass("loader", watcher.places.site(), length_of(loader), source=source)
        this.describe, self._facts = facts.describe, facts
        self._pass = self._pacer.begin(this)
        self._batches = self._inside(start)  # this is where workers start

    def __iter__(self) -> "Paced":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        if "_batches" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __del__(self) -> None:
        if "_pass" in self.__dict__ and current.watcher() is not None:
            self._pass.at = max(self._pass.at, self._given)
            self._pacer.end(self._pass, is_left=not self._pass.cut)

    def __next__(self) -> Any:
        if current.watcher() is None:  # a prefetching thread runs ahead of the steps that we count
            return next(self._batches)
        this, pacer = self._pass, self._pacer
        self._watcher.fetching()
        self._watcher.activity.is_in_short_batch = False
        self._find_its_place()
        if self._given and pacer.lap(this) and self._queue is None and pacer.should_cut(this):
            with self._watcher.device.clock.paused():
                self._queue = self._scan()
        try:
            batch = self._inside(self._fetch if self._queue is None else self._chosen)
        except StopIteration:
            if this.shell is None or not this.cut:
                pacer.end(this)
            else:  # the shell has iterations to visit first
                this.fresh = lambda: self._inside(self._fresh)
            raise
        self._given, this.last_given = self._given + 1, id(batch)
        return batch

    def _inside(self, action: Callable[[], Any]) -> Any:
        """The loops and loaders in a subclass's iterator are part of this one."""
        clock, facts = self._watcher.device.clock, self._facts
        self._readers.facts = facts
        try:
            with current.unwatched(), clock.waiting():
                before = clock.host_seconds()
                found = action()
        finally:
            self._readers.facts = None
        if self._given and len(facts.waits) < _WAITS:
            facts.waits.append(clock.host_seconds() - before)
        return found

    def _fetch(self) -> Any:
        batch = next(self._batches)
        if self._given < _WAITS:
            self._extremes.add(batch)
        return batch

    def _find_its_place(self) -> None:
        """A `for` loop that is waiting for its first item is the same loop as this one."""
        this = self._pass
        if this.is_drawn_from or this.shell is not None:
            return
        loops = [each for each in self._pacer.open if each.kind == "for"]
        if not self._given:
            waiting = next((p for p in reversed(loops) if not p.in_body), None)
            if waiting is not None and waiting.at == 0 and waiting.feeder is None:
                waiting.feeder, this.shell = this, waiting
                this.length = min(filter(None, (this.length, waiting.length)), default=this.length)
            elif waiting is not None:  # it goes beside another loader, or follows one
                this.is_drawn_from = True
            self._laps = {each: (each.feeder or each).at for each in loops}
        else:  # it is drawn from if a loop has gone round since its last batch
            this.is_drawn_from = any(self._laps.get(p) != (p.feeder or p).at for p in loops)

    def _chosen(self) -> Any:
        if self._queue:
            trains = self._watcher.activity.backwards > self._pass.start[1]
            self._watcher.activity.is_in_short_batch = trains and self._queue[0] is self._short
            return self._queue.pop(0)
        if self._pass.wants_more and self._pass.wants_more():
            self._pass.extras += 1
            return self._fresh()
        raise StopIteration

    def _fresh(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:  # the scan read them all
            self._batches = self._start()
            return next(self._batches)

    def _scan(self) -> list[Any]:
        """Read on without running the model, and return the batches that beat all those run."""
        this, pacer = self._pass, self._pacer
        key = this.site, this.source, self._watcher.activity.backwards > this.start[1]
        if key in self._scanned or pacer.timing.step_seconds:
            return []
        self._scanned.add(key)
        self._watcher.say("looking for the largest batch")
        budget, varies = Budget(pacer.pace.limit, waits=bool(self._facts.workers)), False
        budget.start()
        ends = deque[Any](maxlen=2)
        with current.unwatched(), self._readers.scanning() as is_worthwhile:
            while (
                is_worthwhile() and budget.seconds() < (_SCAN if varies else _GLANCE) * budget.limit
            ):
                try:
                    batch = next(self._batches)
                except StopIteration:
                    break
                varies |= self._extremes.add(batch, lambda: batch)  # noqa: B023
                ends.append(batch)
            found, self._extremes = self._extremes.unseen(), Extremes()
            if not pacer.lockstep and self._facts.skip_to_short_batch():
                ends.extend(itertools.islice(self._batches, _READ_AHEAD))
                # A full one follows, since the iterations that are visited next reuse the last.
                self._short = ends.pop() if ends else None
                found = [self._short, *(found or ends)] if self._short is not None else found
        if pacer.lockstep:  # each rank must run as many
            with current.unwatched():
                found = [*found, *(self._fresh() for _ in range(_EXTRAS))][:_EXTRAS]
        return found


class _Facts:
    def __init__(self, samples: int | None, batch_size: int | None, workers: int) -> None:
        self.samples, self.batch_size, self.workers = samples, batch_size, workers
        self.feed: Any = None
        self.skip_to_short_batch: Callable[[], bool] = lambda: False
        self.waits: list[float] = []

    def describe(self, loop: Loop) -> None:
        loop.samples, loop.batch_size, loop.workers = self.samples, self.batch_size, self.workers
        loop.feed = loop.feed or self.feed
        loop.wait = loop.wait or statistics.median(self.waits or [0.0])
