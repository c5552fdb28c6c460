"""Reads a loader's data for real until it has shown enough, and then repeats what was read."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainprobe.gpu import sizing
from trainprobe.records.loops import INPUT, Data
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import length_of
from trainprobe.worker.pace.budget import Budget
from trainprobe.worker.pace.feed import ReadAhead
from trainprobe.worker.pace.hurry import Few, Haste, hurried, widened
from trainprobe.worker.pace.source import Source, last_batches
from trainprobe.worker.processes import cores

# In units of the time limit:
_CHEAP = 0.1  # for a pass, which is then read whole even if it cannot hide anything
_READING = 0.6  # for all loaders together
_RECHECK = 0.002  # for the first batch of each later pass

_SLOW = 0.5  # seconds, beyond which no batch is decoded whole
_EVIDENCE = 8  # batches, in which a program that goes by their values will have done so
_CLOSELY = 2  # batches
_FEWEST = 2
_LOOK = 16  # repeated batches, from one look at the data set's state to the next
_SOURCES = 32
_AHEAD = 2  # batches that each worker prepares in advance
_READS = ("item", "tolist", "numpy", "__index__", "__int__", "__bool__")
_now = time.perf_counter  # the real one


class Readers:
    """What all of a program's loaders share."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.facts: Any = None  # of the pass that is asking for a batch
        self.seconds = 0.0  # spent reading
        self.is_scanning = self.has_repeated = False
        self.is_fetching = False
        self._owner = os.getpid(), threading.get_ident()
        self._sources: dict[object, Source] = {}
        self._data: dict[object, Data] = {}
        self._stop_listening: Callable[[], None] | None = None
        if watcher.device.is_simulated:
            for name in _READS:
                watcher.hooks.replace(torch.Tensor, name, self._read_value)

    @property
    def is_here(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner

    def open(self, loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
        if not self.is_here:
            return start()
        return self.watcher.on_batches(loader, Reader(self, self._source(loader), loader, start))

    @contextmanager
    def scanning(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that says whether reading on can still show something new."""
        self.is_scanning, self.has_repeated = True, False
        try:
            yield lambda: not self.has_repeated
        finally:
            self.is_scanning = False

    def _source(self, loader: DataLoader[Any]) -> Source:
        site, length = self.watcher.places.site(), length_of(loader)
        form = type(loader.dataset), length, loader.batch_size, type(loader.sampler)
        source = self._sources.pop((form, id(loader.dataset)), None)
        if source is None or not source.is_of(loader):
            if (site, form) not in self._data:
                self._data[site, form] = Data(site, length)
                self.watcher.activity.data.append(self._data[site, form])
            source = Source(self._data[site, form], loader)
        self._sources[form, id(loader.dataset)] = source
        if len(self._sources) > _SOURCES:
            del self._sources[next(iter(self._sources))]
        return source

    def _read_value(self, read: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        self._heard(not tensor.is_floating_point())
        return read(tensor, *args, **kwargs)

    def _heard(self, may_be_a_size: bool) -> None:
        """Integers that are read between a batch and the model may decide a size."""
        if may_be_a_size and self.watcher.input_shape is None and not self.is_fetching:
            self.watcher.values_used += 1

    def listen_closely(self, is_wanted: bool) -> None:
        """Also to what torch reads by itself, while a loader gives its first batches."""
        if is_wanted and self._stop_listening is None and self.watcher.device.is_simulated:
            self._stop_listening = sizing.listen(self._heard)
        elif not is_wanted and self._stop_listening is not None:
            self._stop_listening()
            self._stop_listening = None


class Reader:
    """Stands in for DataLoader's own iterator, which it starts only if it needs to."""

    def __init__(
        self, readers: Readers, source: Source, loader: DataLoader[Any], start: Callable[[], Any]
    ) -> None:
        self._readers, self._source, self._loader, self._start = readers, source, loader, start
        self._watcher, self._data = readers.watcher, source.data
        self._limit = self._watcher.pacer.pace.limit
        self._given = self._read = self._largest_until = 0
        self._seen = 0.0
        self._used = 0
        self._starting = 0.0
        self._shapes: list[Any] = []  # that the model was given, as they changed
        self._ready = 0.0  # when the workers would have had the last batch
        self._copies: Iterator[Any] | None = None
        self._ahead: ReadAhead | None = None
        self._rest: list[Any] | None = None  # once it has skipped to its last batches
        if readers.facts is not None:
            readers.facts.skip_to_short_batch = partial(_skip_to_short_batch, weakref.ref(self))
        self._wanted = int(source.has_changed() or source.first_cost < _RECHECK * self._limit)
        if self._wanted or not self._may_repeat():
            self._begin()

    def __iter__(self) -> "Reader":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_ahead" not in self.__dict__:
            raise AttributeError(name)
        return getattr((self._ahead or self._begin()).batches, name)

    def __next__(self) -> Any:
        if not self._readers.is_here:
            return self._whole(next(self._ahead or self._begin()))
        if self._rest is not None:
            if not self._rest:
                raise StopIteration
            return self._rest.pop(0)
        self._note_use()
        if self._given == self._data.batches and self._read < self._given:
            raise StopIteration
        self._readers.is_fetching = True
        self._readers.listen_closely(False)
        try:
            batch = self._repeated() if self._may_repeat() else self._real()
        finally:
            self._readers.is_fetching = False
        self._given += 1
        self._watcher.input_shape, self._used = None, self._watcher.values_used
        self._source.given += 1
        if self._source.given <= _CLOSELY and not self._readers.is_scanning:
            with self._watcher.device.clock.paused():
                self._readers.listen_closely(True)
        return batch

    def skip_to_short_batch(self) -> bool:
        """Make a full batch and the short one all that is left. False if it ends on a full one."""
        self._rest = last_batches(self._loader, self._data.decides) or None
        return self._rest is not None

    def _begin(self) -> ReadAhead:
        watcher, loader = self._watcher, self._loader
        began = _now()
        may_hurry = watcher.may_replay() and self._limit < math.inf
        with hurried(loader, self._haste(), self._workers()) if may_hurry else nullcontext():
            self._ahead = ReadAhead(self._start())
        self._starting = _now() - began
        return self._ahead

    def _workers(self) -> int:
        """A short trial takes few batches, and more workers than cores would only delay those."""
        pacer, workers = self._watcher.pacer, self._loader.num_workers
        if pacer.pace.effort >= 1 or pacer.timing.loader_seconds:
            return workers
        return min(workers, max(cores() - 1, 1))

    def _haste(self) -> Haste:
        """A batch is read whole if a whole pass could be, and might show something."""
        data, workers = self._data, self._loader.num_workers
        share = _READING * self._limit * min(workers or 1, cores()) / (data.batches or 1)
        affordable = share if data.decides else 0.0 if data.is_uniform else min(share, _SLOW)
        timing = self._watcher.pacer.timing.loader_seconds if workers else 0
        return Haste(affordable, max(Haste().glimpse, timing / 4))

    def _whole(self, batch: Any) -> Any:
        return widened(batch, self._data.decides) if isinstance(batch, Few) else batch

    def _note_use(self) -> None:
        watcher, data = self._watcher, self._data
        if not self._given or data.decides or self._readers.is_scanning:
            return
        if watcher.input_shape and [watcher.input_shape] != self._shapes[-1:]:
            self._shapes.append(watcher.input_shape)
        is_last = self._given == data.batches
        is_reshaped = len(self._shapes) - is_last > 2 and not data.varies
        data.decides = is_reshaped or watcher.values_used != self._used

    def _may_repeat(self) -> bool:
        source, data = self._source, self._data
        if self._given == data.batches or not (source.can_repeat and self._watcher.may_replay()):
            return False
        if self._copies is not None and self._given % _LOOK == 0 and source.has_changed():
            self._wanted = self._read + 1
        if self._read < self._wanted or source.batches < min(_FEWEST, data.batches or 1):
            return False
        if self._readers.seconds > _READING * self._limit:
            self._is_uniform()  # so that the answer can say whether the rest matters
            return True
        if data.share == 1:
            # Once loops may be cut, the largest batches must come at once.
            is_late = data.varies and self._watcher.pacer.budget.seconds() > self._limit
            return is_late or not (data.varies or data.decides)
        is_all_read = 0 < self._given == self._seen  # so far, and none of it in a hurry
        if is_all_read and source.cost * (data.batches or 0) < _CHEAP * self._limit:
            return False
        has_shown = (
            source.batches >= _EVIDENCE or source.cost * source.batches > _CHEAP * self._limit
        )
        return has_shown and not data.decides and self._is_uniform()

    def _is_uniform(self) -> bool:
        source = self._source
        with nullcontext() if source.is_checked else self._watcher.device.clock.paused():
            return source.is_uniform(self._loader)

    def _real(self) -> Any:
        clock, workers = self._watcher.device.clock, self._loader.num_workers
        ahead = self._ahead or self._begin()
        is_modelled = bool(workers and self._read and self._watcher.device.is_simulated)
        budget = Budget(self._limit, waits=bool(workers))
        budget.start()
        began, before = _now(), clock.host_seconds()
        with clock.paused() if is_modelled else nullcontext():
            batch = self._next_of(ahead)
        few = batch if isinstance(batch, Few) else None
        if few and not is_modelled and not clock.pauses:
            clock.spend(few.saved, INPUT)
        with clock.paused():
            self._readers.seconds += budget.seconds()
            cost = _now() - began
            if not self._read:
                self._time_first(ahead, batch, cost + (few.saved if few else 0.0))
            elif is_modelled:
                self._source.timed(cost, few.seconds / workers if few else cost)
            else:
                self._source.timed(cost, clock.host_seconds() - before)
            self._read += 1
            batch = self._whole(batch)
            self._note(batch, few.read / few.wanted if few else 1.0)
        if is_modelled:
            self._wait_for_workers()
        return batch

    def _next_of(self, ahead: ReadAhead) -> Any:
        try:
            return next(ahead)
        except StopIteration:
            if self._data.batches is None or self._read == self._given:
                self._data.batches = self._data.batches or self._given
                self._data.read = max(self._data.read, self._seen)
            raise

    def _note(self, batch: Any, share: float) -> None:
        source, data = self._source, self._data
        if self._watcher.device.is_simulated and source.add(batch, self._read == data.batches):
            self._seen = 0.0  # the data is not what it was
        self._seen += share
        data.repeated += share < 1
        data.read = max(data.read, self._seen)
        self._copies = None
        if share < 1:
            self._is_uniform()  # so that the answer can say whether the rest matters

    def _time_first(self, ahead: ReadAhead, first: Any, cost: float) -> None:
        source, workers = self._source, self._loader.num_workers
        source.first_cost = cost + self._starting
        self._readers.seconds += self._starting
        seconds = self._watcher.pacer.timing.loader_seconds
        if workers and seconds and source.feed is None:
            source.feed = ahead.time_workers(first, workers, seconds)
        if self._readers.facts is not None:
            self._readers.facts.feed = source.feed

    def _repeated(self) -> Any:
        clock, source = self._watcher.device.clock, self._source
        with clock.paused():
            if self._copies is None:
                largest = source.largest()
                self._copies = itertools.chain(largest, itertools.cycle(source.pool))
                self._largest_until = self._given + len(largest)
                source.look(self._loader)
            is_last = self._given + 1 == self._data.batches
            batch = source.copy(next(self._copies), self._loader if is_last else None)
            self._data.repeated += 1
            self._watcher.activity.replayed += 1
            self._readers.has_repeated = self._given + 1 >= self._largest_until
        if clock.pauses:
            return batch
        if not self._loader.num_workers:
            clock.spend(source.seconds, INPUT)
        elif self._given:
            self._wait_for_workers()
        else:
            clock.spend(source.first_cost, INPUT)
        return batch

    def _wait_for_workers(self) -> None:
        """They work beside the step, until their queue is full."""
        clock, feed = self._watcher.device.clock, self._source.feed
        seconds, now = feed.batch_seconds if feed else self._source.seconds, clock.host_seconds()
        ahead = _AHEAD * self._loader.num_workers * seconds
        self._ready = max(self._ready or now, now - ahead) + seconds
        if not clock.pauses:
            clock.spend(max(self._ready - now, 0), INPUT)


def _skip_to_short_batch(reference: "weakref.ref[Reader]") -> bool:
    """The pass must not keep its reader, and with it the workers, alive."""
    reader = reference()
    return reader is not None and reader.skip_to_short_batch()
