"""What is known about one loader's data, and copies of its batches."""

import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainprobe.records.loops import Data, Feed
from trainprobe.worker.pace.batches import Extremes, Shapes, length_of, shapes
from trainprobe.worker.pace.hurry import each_column, some_batch, stacks
from trainprobe.worker.pace.replay.surroundings import Surroundings

_POOL = 16  # batches
_POOL_ELEMENTS = 16 << 20
_SPOT_CHECKS = 16
_PARTS = 32


class Source:
    def __init__(self, data: Data, loader: DataLoader[Any]) -> None:
        self.data = data
        self.pool: list[Any] = []
        self.batches = 0  # read since the data last changed
        self.given = 0
        self.cost = 0.0  # what reading a batch takes here
        self.seconds = 0.0  # and on the program's clock
        self.first_cost = 0.0  # of a pass's first, with starting its workers
        self.feed: Feed | None = None
        self._is_repeatable = data.batches is not None and not _is_stream(loader)
        self._dataset = _reference(loader.dataset)
        self._timed = self._elements = 0
        self._extremes = Extremes()
        self._shapes: Shapes | None = None
        self._last: Any = None
        self.is_checked = False
        self._state: tuple[Surroundings, Any] | None = None
        data.read = 0

    @property
    def can_repeat(self) -> bool:
        return self._is_repeatable and bool(self.pool)

    def is_of(self, loader: DataLoader[Any]) -> bool:
        return self._dataset is None or self._dataset() is loader.dataset

    def timed(self, cost: float, seconds: float) -> None:
        self._timed += 1
        self.cost += (cost - self.cost) / self._timed
        self.seconds += (seconds - self.seconds) / self._timed

    def add(self, batch: Any, is_last: bool) -> bool:
        """Note a batch that was read. True if it shows that the data has changed."""
        found = shapes(batch)
        if is_last and self.batches:
            self._last = self._template(batch)
            self._extremes.add(batch, lambda: self._last)
            return False
        is_new = self._shapes is not None and found != self._shapes
        has_changed = is_new and self._state is not None and not self.data.varies
        if has_changed:
            self.pool, self.batches, self._elements, self._last = [], 0, 0, None
            self._extremes, self.is_checked, self._state, self.data.read = (
                Extremes(),
                False,
                None,
                0,
            )
        self.data.varies |= is_new and not has_changed
        self._shapes, self.batches = found, self.batches + 1
        if self.data.varies or self.batches == 1:
            self._extremes.add(batch, lambda: self._template(batch))
        if len(self.pool) < _POOL and self._elements < _POOL_ELEMENTS:
            self._elements += sum(math.prod(shape) for _, shape in found)
            self.pool += filter(None, [self._template(batch)])
        return has_changed

    def largest(self) -> list[Any]:
        """Each pass begins with these, since the model may need more for them than it did."""
        return self._extremes.unseen() if self.data.varies else []

    def copy(self, template: Any, last_of: DataLoader[Any] | None) -> Any:
        if last_of is not None and self._last is None:
            self._last = self._short(template, last_of) or template
        template = template if last_of is None else self._last
        return template.build(template.allocate(), ())

    def look(self, loader: DataLoader[Any]) -> None:
        """Note the state that its samples may depend on, such as the size of a crop."""
        parts = list(_parts(loader.dataset))
        entries = [getattr(type(part), "__getitem__", None) for part in parts]
        entries += [part for part in parts if callable(part)] + [loader.collate_fn]
        surroundings = Surroundings(parts, entries, settings=True)
        self._state = surroundings, surroundings()

    def has_changed(self) -> bool:
        return self._state is None or self._state[0]() != self._state[1]

    def is_uniform(self, loader: DataLoader[Any]) -> bool:
        """Stacking fails unless a batch's samples have one shape. Far samples are compared too."""
        if not self.is_checked:
            self.is_checked = True
            self.data.is_uniform = stacks(loader) and _samples_agree(loader.dataset)
        self.data.is_uniform &= not self.data.varies
        return self.data.is_uniform

    def _template(self, batch: Any) -> Any:
        from trainprobe.gpu.replay.templates import Template, Unrepeatable

        try:
            template = Template(batch)
        except Unrepeatable:
            self._is_repeatable = False
            return None
        template.found = []
        return template

    def _short(self, template: Any, loader: DataLoader[Any]) -> Any:
        """The last batch of a pass, where the samples do not fill it."""
        size, samples = loader.batch_size, length_of(loader.sampler)
        if not (size and samples) or loader.drop_last or not (rest := samples % size):
            return None
        if stacks(loader):
            whole = template.build(template.allocate(), ())
            return self._template(each_column(lambda column: column[:rest], whole))
        try:
            return self._template(some_batch(loader, list(range(rest)), True))
        except Exception:  # it can only be read in a worker, or by other keys
            return None


def last_batches(loader: DataLoader[Any], keeps_values: bool) -> list[Any]:
    """A full batch and one as short as the last, if the samples do not fill that."""
    batching: Any = loader.batch_sampler
    size, sampler = getattr(batching, "batch_size", None), getattr(batching, "sampler", ())
    samples = length_of(loader.dataset if _is_stream(loader) else sampler)
    if not (size and samples and samples % size) or getattr(batching, "drop_last", True):
        return []
    try:
        if _is_stream(loader):
            read = list(itertools.islice(iter(loader.dataset), size))
            return [loader.collate_fn(read), loader.collate_fn(read[: samples % size])]
        indices = list(itertools.islice(sampler, size))
        parts = indices, indices[: samples % size]
        return [some_batch(loader, part, keeps_values) for part in parts]
    except Exception:  # it can only be read in a worker
        return []


def _is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _samples_agree(dataset: Any) -> bool:
    count = length_of(dataset) or 1
    spread = {(count - 1) * part // _SPOT_CHECKS for part in range(_SPOT_CHECKS + 1)}
    try:
        found = [shapes(dataset[index]) for index in sorted(spread)]
    except Exception:  # it can only be read in a worker, or by other keys
        return False
    return all(each == found[0] for each in found)


def _parts(thing: Any, depth: int = 4) -> Iterator[Any]:
    """A data set with the data sets and transforms inside it."""
    if isinstance(thing, list | tuple):
        inner = list(thing[:_PARTS])
    else:
        yield thing
        inner = list(getattr(thing, "__dict__", {}).values())
        inner += thing.children() if isinstance(thing, torch.nn.Module) else []
    for part in inner if depth else ():
        is_object = hasattr(part, "__dict__") and not isinstance(part, type | torch.Tensor)
        is_code = is_object and (callable(part) or isinstance(part, torch.utils.data.Dataset))
        if is_code or isinstance(part, list | tuple):
            yield from _parts(part, depth - 1)


def _reference(dataset: Any) -> "weakref.ref[Any] | None":
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list or a range
        return None
