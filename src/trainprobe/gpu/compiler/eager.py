"""Runs a trace operator by operator, where it cannot be compiled."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from trainprobe.gpu.compiler import traces
from trainprobe.gpu.compiler.traces import Call, Tensors, Trace
from trainprobe.gpu.device.tensors import buffer_of


def run(trace: Trace, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # Writes have changed the inputs' values once already, while the tape ran.
    values = [(b, b.node, b.index) for b in (buffer_of(t) for t in inputs if not t.is_cpu)]
    tensors = traces.begin(trace, inputs)
    groups = [list(calls) for _, calls in itertools.groupby(trace.calls, lambda c: c.checkpoint)]
    for number, calls in enumerate(groups):
        later = {*trace.outputs, *traces.read_by(itertools.chain(*groups[number + 1 :]))}
        if calls[0].checkpoint:
            _checkpoint(calls, tensors, later)
        else:
            _perform(calls, tensors, later)
    for buffer, node, index in values:
        buffer.node, buffer.index = node, index
    return [tensors[slot] for slot in trace.outputs]


def _perform(calls: list[Call], tensors: Tensors, later: set[int]) -> None:
    """Each tensor is dropped after its last use."""
    last = {slot: n for n, call in enumerate(calls) for slot in traces.read_by([call])}
    for n, call in enumerate(calls):
        traces.perform(call, tensors)
        for slot in (*traces.read_by([call]), *call.slots):
            if slot not in later and last.get(slot, n) == n:
                tensors.pop(slot, None)


def _checkpoint(calls: list[Call], tensors: Tensors, later: set[int]) -> None:
    slots = [slot for slot in traces.read_by(calls) if slot in tensors]

    def stretch(*given: torch.Tensor) -> Any:
        inner = dict(zip(slots, given, strict=True))
        _perform(calls, inner, later)
        return inner

    given = [tensors[slot] if slot in later else tensors.pop(slot) for slot in slots]
    tensors.update(checkpoint(stretch, *given, use_reentrant=False, preserve_rng_state=False))
