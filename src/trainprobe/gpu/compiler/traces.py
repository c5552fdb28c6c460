"""What a compiled region did, as plain data, and how to do it again."""

import copyreg
import io
import itertools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.tensors import span, view_of
from trainprobe.gpu.nested import each, leaves


class Slot(NamedTuple):
    """A tensor of a trace. Inputs count down from -1, and results up from 0."""

    number: int


class Form(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return span(self.shape, self.stride) * self.dtype.itemsize

    def over(self, storage: Any) -> torch.Tensor:
        return view_of(storage, self.dtype, self.shape, self.stride, self.offset)

    def empty(self, device: Any) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


class Input(NamedTuple):
    form: Form
    requires_grad: bool
    is_weight: bool
    is_copied: bool = False  # it is changed in place with a gradient, and so is an output too


class Call(NamedTuple):
    operator: str
    args: Any
    kwargs: Any
    results: tuple[Form, ...]
    first: int  # the slot of its first result
    grad: bool
    checkpoint: int = 0  # which checkpointed stretch it is in
    policy: str = ""  # the name of a CheckpointPolicy

    @property
    def slots(self) -> range:
        return range(self.first, self.first + len(self.results))


class Trace(NamedTuple):
    inputs: tuple[Input, ...]
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]


Tensors = dict[int, torch.Tensor]


def begin(trace: Trace, inputs: Sequence[torch.Tensor]) -> Tensors:
    pairs = enumerate(zip(trace.inputs, inputs, strict=True), 1)
    return {-n: tensor.clone() if given.is_copied else tensor for n, (given, tensor) in pairs}


def read_by(calls: Iterable[Call]) -> list[int]:
    slots = (slot for call in calls for slot in leaves(Slot, (call.args, call.kwargs)))
    return list(dict.fromkeys(slot.number for slot in slots))


def perform(call: Call, tensors: Tensors) -> None:
    args, kwargs = each(Slot, lambda slot: tensors[slot.number], (call.args, call.kwargs))
    operator: Any = backend.find(call.operator)
    with torch.set_grad_enabled(call.grad):
        result = operator(*args, **kwargs)
    found = leaves(torch.Tensor, tuple(result) if isinstance(result, tuple) else result)
    tensors.update(zip(itertools.count(call.first), found))


def pickled(value: Any) -> bytes:
    """A memory format would be looked for in any module that has imported torch, the user's too."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    own: Any = {torch.memory_format: lambda layout: (_in_torch, (str(layout),))}
    pickler.dispatch_table = {**copyreg.dispatch_table, **own}
    pickler.dump(value)
    return file.getvalue()


def _in_torch(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))
