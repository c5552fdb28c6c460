"""nn.DataParallel. Its own code runs, over these copies between cards and without its threads."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import comm

from trainprobe.gpu.device import several
from trainprobe.gpu.device.card import card

Tensors = Sequence[torch.Tensor]


def install() -> None:
    functions: Any = comm
    functions.broadcast_coalesced, functions.reduce_add_coalesced = _broadcast, _reduce
    functions.scatter, functions.gather = _scatter, _gather
    for module in ("torch.nn.parallel", "torch.nn.parallel.data_parallel"):
        vars(sys.modules[module])["parallel_apply"] = _apply_in_turn
    vars(sys.modules["torch.nn.parallel._functions"])["_get_stream"] = torch.cuda.current_stream
    wrapper: Any = torch.nn.DataParallel
    wrapper.forward = inspect.unwrap(wrapper.forward)  # which refuses, where there is one card


def _at(tensor: torch.Tensor, index: int) -> torch.Tensor:
    return tensor if several.index_of(tensor) == index else several.copy_to(tensor, index)


def _broadcast(tensors: Tensors, devices: Sequence[int], size: int = 0) -> list[list[torch.Tensor]]:
    for index in devices[1:]:
        card.ledgers[index].is_replica = True
    copies = [[_at(tensor, index) for tensor in tensors] for index in devices]
    for copy in (copy for others in copies[1:] for copy in others if copy.numel()):
        several.storage_of(copy).buffer.held[1].role = "weights"
    return copies


def _reduce(inputs: Sequence[Tensors], destination: int, size: int = 0) -> tuple[Any, ...]:
    """Each replica's gradients are all still held while their sums are made."""
    sums = []
    for first, *others in zip(*inputs, strict=True):
        with several.on(destination):
            total = first.clone()
            for other in others:
                total += _at(other, destination)
        sums.append(total)
    return tuple(sums)


def _scatter(tensor: torch.Tensor, devices: Any, sizes: Any, dim: int, streams: Any) -> Any:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(_at(chunk, index) for chunk, index in zip(chunks, devices, strict=False))


def _gather(tensors: Tensors, dim: int, destination: Any) -> torch.Tensor:
    if destination in ("cpu", -1):
        return torch.cat([tensor.cpu() for tensor in tensors], dim)
    for tensor in tensors[1:]:
        card.note("trainprobe::upload", bytes=tensor.nbytes, waits=False)
    with several.on(destination):
        return torch.cat(list(tensors), dim)


def _apply_in_turn(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    """The cards do not share memory, so the order changes no peak."""
    card.assume(
        "nn.DataParallel's replicas are taken to run side by side. Its step time is unvalidated, "
        "and leaves out their contention for Python."
    )
    outputs = []
    for position, (module, given) in enumerate(zip(modules, inputs, strict=True)):
        args = given if isinstance(given, list | tuple) else (given,)
        with torch.cuda.device(devices[position] if devices else position):
            outputs.append(module(*args, **(kwargs_tup[position] if kwargs_tup else {})))
    return outputs
