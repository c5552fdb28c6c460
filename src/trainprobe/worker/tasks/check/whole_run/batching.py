"""Which samples a loader would read, as batches in an order that is spread over all of them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from trainprobe.worker.pace.batches import length_of

_MOST_DRAWN = 1 << 21  # from a sampler of the program's own
_MOST_UNSIZED = 1 << 14
_GOLDEN = (math.sqrt(5) - 1) / 2


class Batching:
    """Only for a data set that is read by index."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler: Any = loader.batch_sampler
        self.size: int | None = None  # if every batch has it
        self.is_automatic = sampler is not None  # or each index gives a whole batch
        self.is_whole = True  # the sampler was followed to its end
        self._is_shuffled = False
        if type(sampler) is BatchSampler:
            self._keys = self._listed(sampler.sampler)
            self._is_shuffled = type(sampler.sampler) is not SequentialSampler
            if sampler.drop_last and not self._is_shuffled:
                self._keys = self._keys[: len(self._keys) - len(self._keys) % sampler.batch_size]
            self.size = max(min(sampler.batch_size, len(self._keys)), 1)
        else:
            self._keys = self._listed(sampler if self.is_automatic else loader.sampler)
        self.count = -(-len(self._keys) // (self.size or 1))
        is_grouped = self.is_automatic and not self.size
        self.samples = sum(map(len, self._keys)) if is_grouped else len(self._keys)

    def order(self) -> Iterator[int]:
        """Every batch once. Any beginning of it is spread evenly."""
        strides = itertools.count(max(round(self.count * _GOLDEN), 1))
        stride = next(stride for stride in strides if math.gcd(stride, self.count) == 1)
        return (number * stride % self.count for number in range(self.count))

    def keys(self, number: int) -> Any:
        """A short batch is filled with samples of others, so that it could stand anywhere."""
        keys, size, total = self._keys, self.size, len(self._keys)
        if not size:
            return keys[number]
        if self._is_shuffled:  # samples from all over meet, as they will in some epoch
            return [keys[(number + row * self.count) % total] for row in range(size)]
        start = min(number * size, total - size)
        return list(keys[start : start + size])

    def length(self, number: int) -> int:
        return self.size or (len(self._keys[number]) if self.is_automatic else 1)

    def _listed(self, sampler: Any) -> Sequence[Any]:
        if type(sampler) in (SequentialSampler, RandomSampler):
            return range(len(sampler.data_source))
        if type(sampler) is SubsetRandomSampler and isinstance(sampler.indices, list | range):
            return sampler.indices
        length = length_of(sampler)
        most = min(length or _MOST_UNSIZED, _MOST_DRAWN)
        drawn = list(itertools.islice(iter(sampler), most))
        self.is_whole = len(drawn) < most or most == length
        return drawn


def origin(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The data set that really holds a sample, and its index there."""
    while True:
        key = int(key) if hasattr(key, "__index__") and not getattr(key, "ndim", 0) else key
        if type(key) is not int:
            return dataset, key
        if type(dataset) is Subset:
            dataset, key = dataset.dataset, dataset.indices[key]
        elif type(dataset) is ConcatDataset:
            part = sum(size <= key for size in dataset.cumulative_sizes)
            dataset, key = dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part]
        else:
            return dataset, key
