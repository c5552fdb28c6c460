"""Decodes only the first samples of a slow batch, and repeats them to make up its size.

That is done for loaders that stack their samples, so the batch's shapes are right. The few
samples are widened where the program receives them, as workers also make batches that nobody takes.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from trainprobe.worker.nesting import mapped
from trainprobe.worker.pace.budget import Budget

_FEWEST = 4  # samples
_IN_ONE_CALL = 1024  # the same, for a data set that fetches many at once
_IMAGES = 1 << 22  # floats; the virtual GPU would not keep so many
_now = time.perf_counter  # the real one


class Haste(NamedTuple):
    affordable: float = 0.1  # seconds for a whole batch
    glimpse: float = 0.04  # and for the beginning of one that would take longer


@dataclass
class Few:
    """The beginning of a batch."""

    batch: Any
    read: int  # samples
    wanted: int
    seconds: float  # that the whole batch would have taken
    saved: float  # of those


def widened(few: Few, keeps_values: bool) -> Any:
    """The whole batch. Unless it `keeps_values`, a large stack of images is left as zeros."""
    from trainprobe.gpu.device import hollow

    def widen(column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return type(column)(column[n % len(column)] for n in range(few.wanted))
        shape = torch.Size([few.wanted, *column.shape[1:]])
        is_images = column.is_cpu and column.is_floating_point() and shape.numel() > _IMAGES
        if is_images and not keeps_values:
            return hollow.like(torch.empty(shape, dtype=column.dtype, device="meta"))
        return column[torch.arange(few.wanted, device=column.device) % len(column)]

    return each_column(widen, few.batch)


def each_column(change: Callable[[Any], Any], batch: Any) -> Any:
    """For a batch from the default collation, which stacks numbers and lists text."""

    def is_column(value: Any) -> bool:
        is_listed = isinstance(value, list | tuple) and bool(value)
        return isinstance(value, torch.Tensor) or (is_listed and isinstance(value[0], str | bytes))

    return mapped(change, batch, is_column)


def stacks(loader: DataLoader[Any]) -> bool:
    return loader.collate_fn is default_collate and (loader.batch_size or 1) > 1


@contextmanager
def hurried(loader: DataLoader[Any], haste: Haste, workers: int) -> Iterator[None]:
    """An iterator that is started inside gives a `Few` for each batch that would take long.

    It has that many workers, unless they share out a stream, whose batches would then differ.
    """
    own = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "num_workers")}
    if not isinstance(loader.dataset, IterableDataset):
        vars(loader).update(num_workers=workers)
        if stacks(loader):
            vars(loader).update(dataset=_Hurried(loader.dataset, haste), collate_fn=_collate)
    try:
        yield
    finally:
        vars(loader).update(own)


def some_batch(loader: DataLoader[Any], indices: list[Any], keeps_values: bool) -> Any:
    """A batch as large as that of those samples, read here and quickly."""
    samples = _first_samples(loader.dataset, indices, Haste())
    if stacks(loader):
        batch = _collate(samples)
        return widened(batch, keeps_values) if isinstance(batch, Few) else batch
    if isinstance(samples, _Samples):
        samples = [samples[position % len(samples)] for position in range(len(indices))]
    return loader.collate_fn(samples)


def _first_samples(dataset: Any, indices: list[Any], haste: Haste) -> Any:
    size = _IN_ONE_CALL if _fetches_many(dataset) else 1
    if size > 1 and len(indices) <= size:
        return dataset.__getitems__(indices)
    samples, began = _Samples(), _now()
    samples.wanted, budget = len(indices), Budget(haste.affordable)
    budget.start()
    for start in range(0, len(indices), size):
        if start >= _FEWEST and samples.seconds > haste.glimpse:
            own = min(budget.seconds() / samples.seconds, 1)  # the share that was not other work
            if samples.whole_seconds() * own > max(haste.affordable, 2 * haste.glimpse):
                break
        part = indices[start : start + size]
        samples += dataset.__getitems__(part) if size > 1 else [dataset[part[0]]]
        samples.seconds = _now() - began
        if len(samples) == 1:  # which may have opened files
            samples.opening = samples.seconds
    return samples


class _Samples(list[Any]):
    wanted = 0
    opening = seconds = 0.0  # for the first, and for all

    def whole_seconds(self) -> float:
        each = (self.seconds - self.opening) / max(len(self) - bool(self.opening), 1)
        return self.seconds + each * (self.wanted - len(self))


def _collate(samples: Any) -> Any:
    if not isinstance(samples, _Samples) or len(samples) >= samples.wanted:
        return default_collate(samples)
    began, read = _now(), len(samples)
    batch = default_collate(samples)
    stacking = _now() - began
    whole = samples.whole_seconds() + stacking * samples.wanted / read
    return Few(batch, read, samples.wanted, whole, whole - samples.seconds - stacking)


def _fetches_many(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _fetches_many(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


class _Hurried:
    def __init__(self, dataset: Any, haste: Haste) -> None:
        vars(self).update(_dataset=dataset, _haste=haste)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A worker's own set-up may ask what kind of data set it was given."""
        return type(self._dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hurried, (self._dataset, self._haste)

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        return _first_samples(self._dataset, indices, self._haste)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)
