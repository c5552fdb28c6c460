"""Shortens data loaders, keeping their `len`, and finds the largest batch that they hold."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainprobe.records.activity import Loop, Reading
from trainprobe.worker.hooks.loaders import wrap_iterators
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import Extremes
from trainprobe.worker.pace.feed import ReadAhead

_SCAN_SECONDS = 10.0
_GLANCE_SECONDS = 2.0  # when no batch has differed yet, but the collate function would allow it
_EXTRAS = 2  # of the largest batches, on real ranks
_EPOCHS = 3  # of a loop that cannot be shortened from outside


def install() -> None:
    wrap_iterators(_shorten)


def _shorten(watcher: Watcher, loader: DataLoader[Any], start: Callable[[], Any]) -> "Shortened":
    begin = watcher.gauge.moment()
    with watcher.device.clock.waiting():  # this is where workers start
        batches = start()
    shortened = Shortened(watcher, loader, batches, begin)
    shortened.restart = start
    return shortened


class Shortened:
    """Stands in for a loader's iterator."""

    restart: Callable[[], Any]

    def __init__(
        self, watcher: Watcher, loader: DataLoader[Any], batches: Any, begin: Reading
    ) -> None:
        self._batches = batches
        self._ahead = ReadAhead(batches)
        self._watcher = watcher
        self._pacer = watcher.pacer
        self._fixed = loader.collate_fn is default_collate and (loader.batch_size or 1) > 1
        self._extremes = Extremes()
        self._given = 0
        self._queue: list[Any] | None = None  # what is left to give, once the pass is cut
        self._spare: Any = None
        loop = Loop("loader", watcher.places.site(), _length(loader), Reading())
        loop.source, loop.samples = id(loader.dataset), _length(loader.dataset)
        loop.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        loop.workers = loader.num_workers
        self._earlier = [p for p in watcher.activity.loops if p.source == loop.source and p.cut]
        self._pass = self._pacer.begin(loop)
        loop.begin = begin
        self._pass.pending = self._pacer.shorten and not self._earlier
        trained = sum(earlier.trains for earlier in self._earlier)
        if trained >= _EPOCHS and self._pass.parent is None:
            self._pacer.stop(f"{trained} epochs had begun to repeat themselves")

    def __iter__(self) -> "Shortened":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_batches"], name)

    def __del__(self) -> None:
        if "_pass" in self.__dict__ and current.watcher() is not None:
            self._pacer.end(self._pass)

    def __next__(self) -> Any:
        if current.watcher() is None:  # a prefetching thread runs ahead of the steps that we count
            return next(self._ahead)
        self._watcher.fetching(self._pass)
        if self._given and self._pacer.lap(self._pass):
            self._after_lap()
        try:
            with self._watcher.device.clock.waiting():
                batch = next(self._ahead) if self._queue is None else self._chosen()
        except StopIteration:
            self._pacer.end(self._pass)
            raise
        with self._watcher.device.clock.paused():
            if self._queue is None:
                self._note(batch, keep=False)
            if not self._given:
                self._time_workers(batch)
        self._given += 1
        self._spare = batch if self._pacer.shorten else None
        return batch

    def _after_lap(self) -> None:
        this = self._pass
        if len(this.loop.laps) == 1:  # only now is it known whether this pass trains
            this.pending = self._pacer.shorten and not self._was_scanned()
        if self._pacer.shorten and (this.parent or not this.runs_out or self._is_early()):
            self._pacer.went_round(this)
        if self._queue is None and self._pacer.should_cut(this):
            with self._watcher.device.clock.paused():
                self._queue = [] if self._pacer.timing.step_seconds else self._scan()
            if self._pacer.lockstep and not self._was_scanned():  # each rank must run as many
                self._queue = [*self._queue, *[self._spare] * _EXTRAS][:_EXTRAS]
        if this.runs_out and not self._is_early():
            this.pending = False

    def _time_workers(self, first: Any) -> None:
        loop, seconds = self._pass.loop, self._pacer.timing.loader_seconds
        seen = any(other.source == loop.source for other in self._watcher.activity.loops)
        if loop.workers and seconds and not seen:
            began = time.perf_counter()
            loop.feed = self._ahead.time_workers(first, loop.workers, seconds)
            self._pass.began += time.perf_counter() - began

    def _was_scanned(self) -> bool:
        """Whether its largest batches have run already. Evaluating them does not train on them."""
        loop = self._pass.loop
        alike = (earlier for earlier in self._earlier if earlier.batch_size == loop.batch_size)
        return any(earlier.trains or not loop.trains for earlier in alike)

    def _is_early(self) -> bool:
        loops, source = self._watcher.activity.loops, self._pass.loop.source
        return sum(loop.source == source for loop in loops) <= _EPOCHS

    def _chosen(self) -> Any:
        if self._queue:
            return self._queue.pop(0)
        self._pass.pending = False
        if self._pass.wants_more and self._pass.wants_more():
            self._pass.extras += 1
            return self._fresh()
        if self._is_counted_out() and self._given != self._pass.loop.length:
            return self._spare
        raise StopIteration

    def _fresh(self) -> Any:
        try:
            return next(self._ahead)
        except StopIteration:  # the scan read them all
            self._ahead = ReadAhead(self.restart())
            return next(self._ahead)

    def _is_counted_out(self) -> bool:
        """Whether `for step in range(n)` is calling next(), and expects a batch every time."""
        loops = (p for p in self._pacer.open if p.loop.kind == "for" and p.in_body and not p.feeder)
        began = self._pass.began
        return any(sum(p.began + lap.seconds > began for lap in p.loop.laps) > 1 for p in loops)

    def _note(self, batch: Any, keep: bool) -> None:
        self._extremes.add(batch, keep)
        self._pass.loop.varies = self._extremes.varies
        self._pass.loop.scanned = self._extremes.count

    def _scan(self) -> list[Any]:
        """Read on without running the model, and return the batches that beat all those run."""
        if self._was_scanned() or (self._fixed and not self._extremes.varies):
            return []
        self._watcher.say("looking for the largest batch")
        began = time.perf_counter()
        while time.perf_counter() - began < self._patience():
            try:
                self._note(next(self._ahead), keep=True)
            except StopIteration:
                break
        self._pass.began += time.perf_counter() - began
        return self._extremes.unseen()

    def _patience(self) -> float:
        return _SCAN_SECONDS if self._extremes.varies else _GLANCE_SECONDS


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
