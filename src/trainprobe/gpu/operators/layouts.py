"""Questions about a recorded tensor's size and strides."""

import math

from trainprobe.records.activity import TensorSpec


def nbytes(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * tensor.itemsize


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
