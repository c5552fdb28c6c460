"""The buffer in which thread blocks pool their partial results, by the rules of ATen's Reduce.cuh.

It is large only when the innermost axis is kept, as in every bias gradient: about 128 MiB on an
H100. Otherwise it holds one number for each block, and is left out.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from trainprobe.records.activity import TensorSpec
from trainprobe.records.gpu import Gpu

_BLOCK_THREADS = 512
_WARP = 32
_FEWEST_VALUES, _MOST_VALUES = 16, 256  # for each thread
_LARGEST_INPUT = 1 << 31  # bytes; a larger one is reduced in parts


class Reduction(NamedTuple):
    outputs: int
    inputs: int  # for each output
    vector: int  # outputs for each thread
    accumulator: int  # bytes

    def buffer(self, gpu: Gpu) -> int:
        return _buffer(self, gpu.sm_count * threads_per_multiprocessor(gpu))


def threads_per_multiprocessor(gpu: Gpu) -> int:
    if gpu.capability == (7, 5):
        return 1024
    return 1536 if (8, 0) < gpu.capability < (9, 0) or gpu.capability >= (11, 0) else 2048


def describe(x: TensorSpec, dim: int | Sequence[int] | None, words: int = 1) -> Reduction | None:
    """None if the buffer is negligible. `words` is how many numbers a partial result holds."""
    dims = {d % max(len(x.shape), 1) for d in ([dim] if isinstance(dim, int) else dim or ())}
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    reduced, kept = [a for a in axes if a in dims], [a for a in axes if a not in dims]
    if not (reduced and kept and all(x.shape)):
        return None
    if min(x.stride[axis] for axis in reduced) < x.stride[kept[-1]]:
        return None
    outputs, inputs = (math.prod(x.shape[axis] for axis in part) for part in (kept, reduced))
    while inputs > 1 and outputs * inputs * x.itemsize > _LARGEST_INPUT:
        inputs //= 2
    steps = [outputs, *(x.stride[axis] for axis in reduced)]
    vector = math.gcd(4, *steps) if x.stride[kept[-1]] == 1 else 1
    return Reduction(outputs, inputs, vector, words * max(x.itemsize, 4))


@functools.cache
def _buffer(reduction: Reduction, resident_threads: int) -> int:
    outputs, inputs, vector, accumulator = reduction
    threads, columns = _BLOCK_THREADS // vector, outputs // vector
    height = min(_power_of_two(inputs), threads // min(_power_of_two(columns), _WARP))
    width = min(_power_of_two(columns), threads // height)
    values, grid = math.ceil(inputs / height), math.ceil(columns / width)
    full_grid = resident_threads // (width * height)
    if values < _MOST_VALUES or grid > full_grid:
        return 0
    blocks = min(math.ceil(full_grid / grid), math.ceil(values / _FEWEST_VALUES))
    blocks = max(blocks, math.ceil(values / _MOST_VALUES))
    return accumulator * outputs * blocks * width * vector if blocks > 1 else 0


def _power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
