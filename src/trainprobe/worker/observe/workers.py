"""The memory of a loader's workers, which a short run does not show.

A forked worker copies each page of Python objects that it reads, so it grows until it has seen
the whole data set. One fork reads a few stretches of samples, to find out by how much.
"""

import mmap
import multiprocessing
import time
import warnings
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from trainprobe.worker.nesting import tensors_in

_STRETCHES = 3
_now = time.perf_counter  # the real one


@dataclass
class Workers:
    count: int
    samples: int
    persist: bool  # from pass to pass, each time with other samples
    shuffles: bool
    fixed: int = 0  # for each worker: its own start, and its batches
    per_sample: float = 0.0

    def total(self, passes: float) -> int:
        draws = max(passes, 1) if self.persist and self.shuffles else 1.0
        if self.shuffles and self.per_sample:  # any of a page's samples has it copied
            draws *= max(mmap.PAGESIZE / self.per_sample, 1)
        share = 1 - (1 - 1 / self.count) ** draws
        return int(self.count * (self.fixed + share * self.per_sample * self.samples))


def examine(loader: DataLoader[Any], seconds: float) -> Workers:
    data: Any = loader.dataset
    is_indexed = not isinstance(data, IterableDataset) and hasattr(data, "__len__")
    shuffles = not isinstance(loader.sampler, SequentialSampler)
    samples = len(data) if is_indexed else 0
    found = Workers(loader.num_workers, samples, loader.persistent_workers, shuffles)
    if samples > _STRETCHES and (measured := _in_a_fork(data, seconds)):
        start, sample, found.per_sample = measured
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        # The batches in its queue, and the samples of the one that it is putting together.
        found.fixed = start + sample * size * ((loader.prefetch_factor or 2) + 1)
    return found


def _in_a_fork(data: Any, seconds: float) -> tuple[int, int, float] | None:
    if "fork" not in multiprocessing.get_all_start_methods():
        return None
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_read, args=(data, seconds, theirs), daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, as for any worker
        process.start()
    try:
        return ours.recv() if ours.poll(4 * seconds) else None
    finally:
        process.kill()
        process.join()


def _read(data: Any, seconds: float, answer: Any) -> None:
    """The slowest growth counts: what is not for the samples themselves soon levels off."""
    torch.set_num_threads(1)
    process, longest = psutil.Process(), len(data) // (_STRETCHES + 1)
    try:
        sample = sum(tensor.nbytes for tensor in tensors_in(data[0]))
        start = before = process.memory_full_info().uss
        rates, index = [], 1
        for _ in range(_STRETCHES):
            first, end = index, _now() + seconds / _STRETCHES
            while index == first or (index - first < longest and _now() < end):
                data[index]
                index += 1
            now = process.memory_full_info().uss
            rates.append(max(now - before, 0) / (index - first))
            before = now
        answer.send((start, sample, min(rates)))
    except Exception:  # it needs a real worker around it, or other keys
        answer.send(None)
