"""Gathering, scattering and sorting."""

import math

from trainprobe.gpu.operators.layouts import count, inputs, nbytes, result_of, size
from trainprobe.gpu.operators.registry import aten, register
from trainprobe.gpu.operators.scratch import INDEX, Scratch, copies_of
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator, TensorSpec

_SORTED_IN_PLACE = 4096  # rows up to this length


def gather(call: Operator, setting: Setting) -> list[Kernel]:
    """Only the chosen part of the first operand is read."""
    results = [*call.outputs, *call.written]
    moved = size(*inputs(call)[1:]) + 2 * size(*results)
    return [Kernel("indexing.gather", moved, sum(map(count, results)))]


def scatter(call: Operator, setting: Setting) -> list[Kernel]:
    """In place, only the chosen part of the first operand is touched."""
    given = inputs(call)[1:] if call.written else inputs(call)
    moved = 2 * size(*given) + size(*call.outputs)
    return [Kernel("indexing.scatter", moved, max(map(count, given), default=0), launches=2)]


def _index_put(call: Operator) -> Scratch:
    """To accumulate, as every indexing does in backward, the positions are sorted first."""
    a = call.arguments
    if not a["accumulate"]:
        return Scratch()
    counts = [
        math.prod(a["values"].shape[:1] if index.itemsize == 1 else index.shape)  # or a mask
        for index in a["indices"]
        if index
    ]
    run = INDEX * min(max(counts, default=0), count(a["values"]))
    return Scratch(copies_of(call, "self", "values"), (run, run, run, run, 2 * run))


def _embedding_backward(call: Operator) -> Scratch:
    """Above 3072 indices, they are sorted and summed in fp32 by segments of at most ten rows."""
    gradient, n = call.arguments["grad_output"], count(call.arguments["indices"])
    segments = n // 10 + min(n, call.arguments["num_weights"])
    sizes = (*[INDEX * n] * 3, 4 * segments * gradient.shape[-1]) if n > 3072 else ()
    return Scratch(copies_of(call, "grad_output"), sizes)


def _radix_sort(x: TensorSpec, dim: int) -> tuple[int, ...]:
    """Starting indices and a second buffer of pairs. A few middling rows are sorted as one."""
    if not x.shape or x.shape[dim] <= _SORTED_IN_PLACE:
        return ()
    n, length, pair = count(x), x.shape[dim], x.itemsize + INDEX
    turned = () if x.stride[dim] == 1 else (nbytes(x), nbytes(x), INDEX * n)
    if n == length or length >= 1_000_000:
        return (*turned, INDEX * length, pair * length)
    if n < 128 * length:
        return (*turned, INDEX * n, INDEX * n, nbytes(x), pair * n)
    return (*turned, INDEX * n, pair * n)


def _sort_scratch(call: Operator) -> Scratch:
    return Scratch(workspaces=_radix_sort(call.arguments["self"], call.arguments["dim"]))


def _topk(call: Operator) -> Scratch:
    """Only the chosen values are sorted, into a second pair of results."""
    chosen = result_of(call)
    sort = _radix_sort(chosen, call.arguments["dim"]) if call.arguments["sorted"] else ()
    results = (INDEX * count(chosen), nbytes(chosen)) if sort else ()
    return Scratch(copies_of(call, "self"), (*results, *sort))


def _sort_time(call: Operator, setting: Setting) -> list[Kernel]:
    """A radix sort takes one pass for each byte of the key."""
    x = inputs(call)[0]
    moved = x.itemsize * (2 * size(x) + size(*call.outputs))
    return [Kernel("sorting.radix", moved, x.itemsize * count(x), launches=2 * x.itemsize)]


register(aten("index index_select gather take"), time=gather)
register(aten("_embedding_bag _embedding_bag_forward_only"), time=gather)
register(aten("index_put* _index_put* index_add* index_copy* index_fill* scatter*"), time=scatter)
register("aten::_index_put_impl_", scratch=_index_put)
register("aten::embedding_dense_backward", scratch=_embedding_backward, time=scatter)
register("aten::sort", scratch=_sort_scratch, time=_sort_time)
register("aten::topk", scratch=_topk, time=_sort_time)
register(aten("kthvalue median"), time=_sort_time)
register(aten("unique* _unique*"), time=_sort_time, waits=True)
register(aten("nonzero bincount repeat_interleave"), waits=True)
