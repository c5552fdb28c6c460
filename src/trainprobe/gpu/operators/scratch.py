"""Memory that CUDA's kernels take for the length of one call.

The rules follow the kernels in aten/src/ATen/native. Left out: cuFFT, cuSOLVER, the deterministic
variants of scatters, and buffers that hold one number for each thread block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainprobe.gpu.operators.layouts import is_dense, nbytes
from trainprobe.records.activity import Operator
from trainprobe.records.gpu import Gpu

INDEX = 8  # bytes


class Scratch(NamedTuple):
    """Plans are shared between cards, so what depends on the card is described, not sized."""

    copies: tuple[int, ...] = ()  # of inputs in the wrong layout, made before the outputs
    workspaces: tuple[int, ...] = ()  # made after the outputs
    elastic: tuple[Any, ...] = ()  # a convolution's passes, one after each of the first outputs
    by_card: Callable[[Gpu], int] | None = None  # one more workspace, made last
    blas: bool = False


ScratchRule = Callable[[Operator], Scratch]


def copies_of(call: Operator, *names: str, channels_last: bool = False) -> tuple[int, ...]:
    tensors = [call.arguments.get(name) for name in names]
    return tuple(nbytes(t) for t in tensors if t and not is_dense(t, channels_last))


def copied_first(*names: str) -> ScratchRule:
    return lambda call: Scratch(copies_of(call, *names))


def copied_later(*names: str) -> ScratchRule:
    """Structured kernels are handed their outputs, and only then make their inputs contiguous."""
    return lambda call: Scratch(workspaces=copies_of(call, *names))
