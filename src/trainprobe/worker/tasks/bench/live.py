"""Carries a module or callable with its inputs from the caller's process to a worker's device.

Tensors travel apart from the objects that hold them, so that those in a closure reach the
device too.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.worker.jobs.live import host_copy
from trainprobe.worker.nesting import tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Stored(NamedTuple):
    values: torch.Tensor  # on the CPU
    moves: bool  # to the device
    is_parameter: bool
    learns: bool


@dataclass
class Live:
    function: Callable[..., Any]
    arguments: Arguments  # on the CPU
    tensors: list[torch.Tensor]  # that the function holds on the device


def pack(function: Callable[..., Any], inputs: Any) -> bytes:
    """`inputs` is a tuple of arguments, a mapping of keyword arguments, or the one argument."""
    if isinstance(inputs, Mapping):
        arguments: Arguments = ((), dict(inputs))
    else:
        plain_tuple = type(inputs) is tuple
        arguments = (inputs if plain_tuple else () if inputs is None else (inputs,), {})
    if isinstance(function, nn.Module) and not any(arguments):
        raise UsageError("A module needs example inputs, as in bench(model, torch.randn(8, 10)).")
    try:
        return pickle.dumps((_dump(function), _dump(arguments)))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The {type(function).__name__} or its inputs cannot be sent to a worker: {error}. "
            "Pass a Job whose model() builds it instead."
        ) from None


def unpack(payload: bytes, device: str) -> Live:
    function, arguments = pickle.loads(payload)
    loaded, tensors = _load(function, device)
    inputs, _ = _load(arguments, "cpu")
    for tensor in tensors_in(inputs):
        tensor.requires_grad_(False)
    return Live(loaded, inputs, tensors)


def _dump(value: Any) -> tuple[bytes, list[_Stored]]:
    stream = io.BytesIO()
    found: dict[int, tuple[int, torch.Tensor]] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if isinstance(obj, torch.Tensor) and (nn.parameter.is_lazy(obj) or obj.is_meta):
                raise UsageError("The module's weights do not exist yet. Run or load it first.")
            if type(obj) not in (torch.Tensor, nn.Parameter):
                return None
            return found.setdefault(id(obj), (len(found), obj))[0]

    Pickler(stream).dump(value)
    # Beside tensors on an accelerator, those on the CPU are there on purpose.
    all_move = all(tensor.is_cpu for _, tensor in found.values())
    return stream.getvalue(), [
        _Stored(
            host_copy(tensor.detach()),
            all_move or not tensor.is_cpu,
            isinstance(tensor, nn.Parameter),
            tensor.requires_grad and tensor.is_leaf,
        )
        for _, tensor in found.values()
    ]


def _load(dumped: tuple[bytes, list[_Stored]], device: str) -> tuple[Any, list[torch.Tensor]]:
    stream, stored = dumped
    tensors, moved = [], []
    for values, moves, is_parameter, learns in stored:
        tensor = values.to(device) if moves else values
        tensor = nn.Parameter(tensor, learns) if is_parameter else tensor.requires_grad_(learns)
        tensors.append(tensor)
        moved += [tensor] if moves else []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(stream)).load(), moved
