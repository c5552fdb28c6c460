"""Reductions and scans."""

import functools
import math
from collections.abc import Callable
from typing import Any

from trainprobe.gpu.operators.layouts import (
    count,
    innermost,
    inputs,
    is_dense,
    nbytes,
    result_of,
    size,
)
from trainprobe.gpu.operators.registry import aten, register
from trainprobe.gpu.operators.scratch import Scratch, ScratchRule
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu

_BLOCK_THREADS = 512
_WARP = 32
_FEWEST_VALUES, _MOST_VALUES = 16, 256  # for each thread
_LARGEST_INPUT = 1 << 31  # bytes; a larger one is reduced in parts


def threads_per_multiprocessor(gpu: Gpu) -> int:
    if gpu.capability == (7, 5):
        return 1024
    return 1536 if (8, 0) < gpu.capability < (9, 0) or gpu.capability >= (11, 0) else 2048


def partial_results(x: TensorSpec, dim: Any, words: int = 1) -> Callable[[Gpu], int] | None:
    """The buffer in which thread blocks pool results of `words` numbers, as in ATen's Reduce.cuh.

    It is large only when the innermost axis is kept, as in every bias gradient: about 128 MiB on an
    H100. Otherwise it holds one number for each block, and is left out.
    """
    dims = {d % max(len(x.shape), 1) for d in ([dim] if isinstance(dim, int) else dim or ())}
    axes = [axis for axis, length in enumerate(x.shape) if length > 1]
    reduced, kept = [a for a in axes if a in dims], [a for a in axes if a not in dims]
    if not (reduced and kept and all(x.shape)):
        return None
    if min(x.stride[axis] for axis in reduced) < x.stride[kept[-1]]:
        return None
    outputs, terms = (math.prod(x.shape[axis] for axis in part) for part in (kept, reduced))
    while terms > 1 and outputs * terms * x.itemsize > _LARGEST_INPUT:
        terms //= 2
    steps = [outputs, *(x.stride[axis] for axis in reduced)]
    vector = math.gcd(4, *steps) if x.stride[kept[-1]] == 1 else 1
    work = outputs, terms, vector, words * max(x.itemsize, 4)
    return lambda gpu: _buffer(*work, gpu.sm_count * threads_per_multiprocessor(gpu))


@functools.cache
def _buffer(outputs: int, terms: int, vector: int, accumulator: int, resident_threads: int) -> int:
    """Each thread makes `vector` of the outputs, and each output takes `terms` values."""
    threads, columns = _BLOCK_THREADS // vector, outputs // vector
    height = min(_power_of_two(terms), threads // min(_power_of_two(columns), _WARP))
    width = min(_power_of_two(columns), threads // height)
    values, grid = math.ceil(terms / height), math.ceil(columns / width)
    full_grid = resident_threads // (width * height)
    if values < _MOST_VALUES or grid > full_grid:
        return 0
    blocks = min(math.ceil(full_grid / grid), math.ceil(values / _FEWEST_VALUES))
    blocks = max(blocks, math.ceil(values / _MOST_VALUES))
    return accumulator * outputs * blocks * width * vector if blocks > 1 else 0


def _power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _scratch(words: int = 1, converts: bool = False) -> ScratchRule:
    """Only 16-bit floats are widened inside the kernel: `mask.sum()` makes an int64 copy."""

    def rule(call: Operator) -> Scratch:
        x, result = call.arguments["self"], result_of(call)
        widened = "float16" in x.dtype and result.dtype.endswith("float32")
        copied = converts and x.dtype != result.dtype and not widened and "complex" not in x.dtype
        return Scratch(
            workspaces=(count(x) * result.itemsize,) if copied else (),
            by_card=partial_results(x, call.arguments.get("dim"), words),
        )

    return rule


def _scan(call: Operator) -> Scratch:
    """The input is copied to the result's dtype, and made contiguous."""
    x, result = call.arguments["self"], result_of(call)
    return Scratch(workspaces=(nbytes(result),) * ((x.dtype != result.dtype) + (not is_dense(x))))


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    read = inputs(call)
    x, axes = read[0], call.arguments.get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    along, rank = innermost(x), len(x.shape)
    inner = not axes or along is None or along % rank in [axis % rank for axis in axes]
    kind = "reduction.inner" if inner else "reduction.outer"
    return [Kernel(kind, size(*read, *call.outputs), count(x))]


register(aten("sum mean prod"), scratch=_scratch(converts=True), time=_time)
register(aten("nansum"), scratch=_scratch(converts=True))
register(aten("linalg_vector_norm amax amin"), scratch=_scratch(), time=_time)
register(aten("max min argmax argmin var std var_mean std_mean"), scratch=_scratch(4), time=_time)
register(aten("any all"), time=_time)
register(aten("cumsum cumprod"), scratch=_scan)
register(aten("sum nansum mean linalg_vector_norm dot"), totals=True)
register(aten("linalg_vector_norm"), is_norm=True)
