"""Questions about a recorded call's tensors: their sizes and strides."""

import math
from collections.abc import Iterator

from trainprobe.gpu.nested import leaves
from trainprobe.records.activity import Operator, TensorSpec


def inputs(call: Operator) -> list[TensorSpec]:
    return leaves(TensorSpec, call.arguments)


def result_of(call: Operator) -> TensorSpec:
    return (call.outputs or call.written)[0]


def count(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape)


def nbytes(tensor: TensorSpec) -> int:
    return count(tensor) * tensor.itemsize


def size(*tensors: TensorSpec) -> int:
    """Bytes in memory, so a broadcast dimension counts once."""
    return sum(
        t.itemsize * math.prod(n if step else min(n, 1) for n, step in dimensions(t))
        for t in tensors
    )


def dimensions(tensor: TensorSpec) -> Iterator[tuple[int, int]]:
    return zip(tensor.shape, tensor.stride, strict=True)


def innermost(tensor: TensorSpec) -> int | None:
    """The dimension along which memory is closest, counted from the end."""
    steps = [(step, i) for i, (n, step) in enumerate(dimensions(tensor)) if n > 1 and step]
    return min(steps)[1] - len(tensor.shape) if steps else None


def runs_along_channels(tensor: TensorSpec) -> bool:
    rank = len(tensor.shape)
    return rank > 3 and math.prod(tensor.shape[2:]) > 1 and innermost(tensor) == 1 - rank


def is_dense(tensor: TensorSpec, channels_last: bool = False) -> bool:
    order = list(range(len(tensor.shape)))
    return is_dense_in(tensor, [0, *order[2:], 1] if channels_last else order)


def is_dense_in(tensor: TensorSpec, order: list[int]) -> bool:
    """Whether it is contiguous once its axes are put in that order."""
    expected = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride[axis] != expected:
            return False
        expected *= tensor.shape[axis]
    return True


def is_channels_last(tensor: TensorSpec) -> bool:
    """As suggest_memory_format decides: by the order of the strides, so a slice counts too."""
    if len(tensor.shape) not in (4, 5) or not tensor.stride[1]:
        return False
    least = tensor.stride[1]
    for axis in (1, *range(len(tensor.shape) - 1, 1, -1), 0):
        if tensor.stride[axis] < least or (axis == 0 and least == tensor.stride[1]):
            return False
        least = tensor.stride[axis] * tensor.shape[axis]
    return True
