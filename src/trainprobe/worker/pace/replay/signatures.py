"""What must be the same for one call to stand in for another."""

import enum
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from trainprobe.gpu.replay.memo import is_plain
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.worker.pace.replay.surroundings import PLAIN, glance

_DEPTH = 6
_LOOKED_AT = 1 << 12  # floats on the host; more than that are images or features


class Arguments:
    """A call's arguments. Sizes are kept apart from the rest, so that they can be compared."""

    __slots__ = ("form", "on_host", "sizes", "tensors")

    def __init__(self, values: Any) -> None:
        self.tensors: list[torch.Tensor] = []  # those on the device
        self.on_host = False  # integers whose values the model may size things by
        self.form = self._form(values, _DEPTH)
        self.sizes = tuple([(tensor.shape, tensor.stride()) for tensor in self.tensors])

    def _form(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if not depth:
            raise Unrepeatable
        if isinstance(value, list | tuple):
            return kind, *[self._form(item, depth - 1) for item in value]
        if isinstance(value, dict):
            return kind, *[(key, self._form(item, depth - 1)) for key, item in value.items()]
        if isinstance(value, nn.Module | type | FunctionType | MethodType | enum.Enum):
            return glance(value)
        if hasattr(value, "tobytes"):  # a NumPy array or number, or an image
            return kind, getattr(value, "shape", None), hash(value.tobytes())
        if hasattr(value, "__dict__"):
            return kind, self._form(vars(value), depth - 1)
        if isinstance(value, slice | range):
            return repr(value)
        raise Unrepeatable

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad:
            if tensor.is_floating_point() and tensor.numel() > _LOOKED_AT:
                return tensor.shape, tensor.dtype
            self.on_host |= not tensor.is_floating_point()
            return tensor.shape, tensor.dtype, hash(tuple(tensor.flatten().tolist()))
        if not is_plain(tensor):
            raise Unrepeatable
        for position, seen in enumerate(self.tensors):
            if seen is tensor:  # attention takes another path when its inputs are one tensor
                return (position,)
        self.tensors.append(tensor)
        return tensor.dtype, tensor.dim(), tensor.requires_grad
