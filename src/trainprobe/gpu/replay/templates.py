"""Copies of a nested value with fresh tensors, such as a model's output or a batch."""

import copy
import enum
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.host import duplicate
from trainprobe.gpu.device.tensors import BLANK, Layout, buffer_of, is_virtual, new_storage, view_of

Build = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]  # from new and given ones

_DEPTH = 8
_COPIED = 1 << 16  # elements; a larger tensor on the host is shared among the copies
_ATOMS = (
    type(None), int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, slice,
    range, type, enum.Enum, FunctionType, BuiltinFunctionType, MethodType, ModuleType,
    torch.nn.Module,
)  # fmt: skip


class Unrepeatable(Exception):
    """The call did something that skipping it could not do."""


class View(NamedTuple):
    storage: int  # a position in Template.storages
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Contents(NamedTuple):
    nbytes: int
    node: values.Node | None
    slot: int


class Template:
    """Holds no device memory. Tensors among `given` are passed on, not copied."""

    def __init__(self, value: Any, given: Sequence[torch.Tensor] = (), since: int = -1) -> None:
        """Other tensors must have been allocated after the tick `since`."""
        self.views: list[View] = []
        self.storages: list[Contents] = []
        self.found: list[torch.Tensor] = []  # the value's own new tensors; clear it after use
        self._given = {id(tensor): position for position, tensor in enumerate(given)}
        self._since = since
        self._buffers: dict[int, int] = {}
        self.build = self._compile(value, _DEPTH) or _constant(value)

    def allocate(self) -> list[torch.Tensor]:
        storages = []
        for nbytes, node, slot in self.storages:
            storages.append(new_storage(nbytes))
            storages[-1].buffer.node, storages[-1].buffer.index = node, slot
        return [
            view_of(storages[position], dtype, shape, stride, offset)
            for position, dtype, shape, stride, offset in self.views
        ]

    def as_guesses(self) -> None:
        """Copies get the same values, so that probabilities stay valid, but not as exact ones."""
        self.storages = [each._replace(node=_guess(each)) for each in self.storages]

    def resized(self, shapes: Sequence[tuple[int, ...]]) -> "Template":
        """The same nesting around dense tensors of other shapes."""
        other = copy.copy(self)
        other.views, other.storages = [], []
        for position, (view, shape) in enumerate(zip(self.views, shapes, strict=True)):
            stride, step = [0] * len(shape), 1
            for axis in sorted(range(len(shape)), key=lambda axis: (view.stride[axis], -axis)):
                stride[axis], step = step, step * max(shape[axis], 1)
            other.views.append(View(position, view.dtype, shape, tuple(stride), 0))
            other.storages.append(
                Contents(Layout.strided(shape, stride, view.dtype).nbytes, None, 0)
            )
        return other

    def _compile(self, value: Any, depth: int) -> Build | None:
        """None for a value that holds no tensor, and so can be shared."""
        if isinstance(value, _ATOMS):
            return None
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if not depth:
            return None
        if isinstance(value, list | tuple):
            return self._sequence(value, depth - 1)
        if isinstance(value, dict) or hasattr(value, "__dict__"):
            return self._object(value, depth - 1)
        return None

    def _tensor(self, tensor: torch.Tensor) -> Build:
        if (given := self._given.get(id(tensor))) is not None:
            return lambda new, tensors: tensors[given]
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
            raise Unrepeatable
        if not is_virtual(tensor):
            if tensor.requires_grad:
                raise Unrepeatable
            small = tensor.numel() <= _COPIED
            kept = tensor.clone() if small else tensor.detach()
            return (lambda *_: duplicate(kept)) if small else (lambda *_: kept.detach())
        position = next((i for i, seen in enumerate(self.found) if seen is tensor), None)
        if position is None:
            position = len(self.found)
            self.found.append(tensor)
            form = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
            self.views.append(View(self._storage(tensor), tensor.dtype, *form))
        return lambda new, given: new[position]

    def _storage(self, tensor: torch.Tensor) -> int:
        buffer = buffer_of(tensor)
        if id(buffer) not in self._buffers:
            if buffer.held is not None and buffer.held[1].born <= self._since:
                raise Unrepeatable  # a view of what was there before
            self._buffers[id(buffer)] = len(self.storages)
            node = None if buffer.node is BLANK else buffer.node
            self.storages.append(Contents(buffer.nbytes, node, buffer.index))
        return self._buffers[id(buffer)]

    def _parts(self, items: Any, depth: int) -> tuple[list[Build], bool]:
        items = list(items)
        parts = [self._compile(item, depth) for item in items]
        builds = [part or _constant(item) for part, item in zip(parts, items, strict=True)]
        return builds, any(parts)

    def _sequence(self, value: Any, depth: int) -> Build | None:
        (parts, has_tensors), kind = self._parts(value, depth), type(value)
        if not has_tensors:
            items = tuple(value)
            return (lambda *_: list(items)) if kind is list else None
        if hasattr(value, "_fields"):
            return lambda new, given: tuple.__new__(kind, [part(new, given) for part in parts])
        return lambda new, given: kind([part(new, given) for part in parts])

    def _object(self, value: Any, depth: int) -> Build | None:
        """Its constructor is left out, since that may check or compute."""
        kind, entries = type(value), dict.copy(value) if isinstance(value, dict) else {}
        attributes = getattr(value, "__dict__", {})
        parts, has_tensors = self._parts([*entries.values(), *attributes.values()], depth)
        if not has_tensors and kind is not dict:
            return None
        base: Any = next((b for b in (OrderedDict, dict) if isinstance(value, b)), object)
        if base is object and kind.__basicsize__ > _Plain.__basicsize__:
            raise Unrepeatable  # it has state in slots or in C
        items = list(zip(entries, parts, strict=False))
        fields = list(zip(attributes, parts[len(entries) :], strict=True))

        def build(new: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> Any:
            made = base.__new__(kind)
            for key, part in items:
                base.__setitem__(made, key, part(new, given))
            for name, part in fields:
                made.__dict__[name] = part(new, given)
            return made

        return build


class _Plain:
    pass


def _constant(value: Any) -> Build:
    return lambda new, given: value


def _guess(contents: Contents) -> values.Node | None:
    node = contents.node
    # A lone number is a loss, and what has no recipe is made up anew each time.
    if node is None or contents.nbytes <= 4 or (node.call is None and not node.exact):
        return None
    twin = copy.copy(node)
    twin.exact, twin.storages = False, dict(node.storages)
    if node.call is not None:  # one more input, so that the result stays a guess once computed
        twin.inputs = [
            *node.inputs,
            values.Ref(values.Node(None, False), 0, 1, (), (), 0, torch.uint8),
        ]
    return twin
