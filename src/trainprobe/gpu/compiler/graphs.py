"""CUDA graphs: memory from a private pool, and kernels that are launched all at once.

A pool is a stream of the allocator whose segments are never given back while a graph uses it.
"""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import is_virtual
from trainprobe.gpu.timing.costs import GRAPHED

_TREES = -2  # the pool that all of torch.compile's graphs share
_pools = itertools.count(-3, -1)
_capturing: list["CUDAGraph"] = []
_STALE = "A replayed CUDA graph repeats its memory and time, but its results keep their values."


def functions() -> dict[str, Any]:
    """What replaces torch.cuda's own. Its `make_graphed_callables` builds on these."""
    return {
        "CUDAGraph": CUDAGraph,
        "graph": capturing,
        "graph_pool_handle": lambda: (0, next(_pools)),
        "is_current_stream_capturing": lambda: bool(_capturing),
    }


@contextlib.contextmanager
def tree(is_graphed: bool, inputs: Any = ()) -> Iterator[None]:
    """A compiled graph under mode="reduce-overhead", which keeps a copy of inputs that move."""
    if not is_graphed or _capturing:
        yield
        return
    allocator, start = card.ledger.allocator, len(card.sequence)
    allocator.private[_TREES] = 1
    stream, card.thread.stream = card.thread.stream, _TREES
    try:
        copies = [tensor.detach().clone() for tensor in inputs if _moves(tensor)]
        yield
        del copies
    finally:
        card.thread.stream = stream
    card.sequence[start:] = _launched_together(card.sequence[start:])


def _moves(tensor: torch.Tensor) -> bool:
    """Weights stay where they are, and so does what mark_static_address was given, like a cache."""
    if isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type"):
        return False
    held = is_virtual(tensor) and values.buffer_of(tensor).held
    return bool(held and held[1].stream != _TREES and held[1].role != "weights")


def _launched_together(calls: list[int]) -> list[int]:
    return [*calls[:1], *map(_without_launch, calls[1:])]


@functools.cache
def _without_launch(index: int) -> int:
    call = card.operators[index]
    return card.add(dataclasses.replace(call, arguments={**call.arguments, GRAPHED: True}), None)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._pool = 0
        self._calls: list[int] | None = None
        self._release: Any = lambda: None

    def capture_begin(self, pool: Any = None, *args: Any, **options: Any) -> None:
        self._pool = pool[1] if pool else next(_pools)
        allocator = card.ledger.allocator
        allocator.private[self._pool] = allocator.private.get(self._pool, 0) + 1
        self._release = weakref.finalize(self, allocator.leave_pool, self._pool)
        self._stream, card.thread.stream = card.thread.stream, self._pool
        self._start, card.captured = len(card.sequence), []
        _capturing.append(self)

    def capture_end(self) -> None:
        _capturing.remove(self)
        card.thread.stream = self._stream
        calls, card.captured = [*(card.captured or ()), *card.sequence], None
        self._calls = _launched_together(calls[self._start :])

    def replay(self) -> None:
        if self._calls is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        card.assume(_STALE)
        card.sequence.extend(self._calls)

    def reset(self) -> None:
        self._calls = None
        self._release()

    def pool(self) -> tuple[int, int]:
        return 0, self._pool

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: Any) -> None:
        pass


@contextlib.contextmanager
def capturing(
    cuda_graph: CUDAGraph, pool: Any = None, *args: Any, **options: Any
) -> Iterator[None]:
    card.synchronize()
    card.ledger.allocator.empty_cache()
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()
