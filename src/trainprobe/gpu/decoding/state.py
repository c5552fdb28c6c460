"""The Python state around a call: whatever can be reached from its arguments and its module."""

import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.tensors import buffer_of
from trainprobe.gpu.replay.memo import is_plain
from trainprobe.records.activity import Allocation

Path = tuple[Any, ...]  # keys and indexes, from a list of the call's arguments and its module

PLAIN = (type(None), bool, float, str, torch.dtype, torch.device)
_CLOSED = (type, FunctionType, MethodType, ModuleType, torch.Tensor)
_UNCHANGING = ("_parameters", "_trainprobe")
_DEPTH = 24
_TABLE = 4096  # entries, from which only the length is watched, as of a tokenizer's vocabulary


class Seen(NamedTuple):
    """A tensor as it was, without keeping its memory alive."""

    tensor: "weakref.ref[torch.Tensor]"
    shape: tuple[int, ...]
    allocation: Allocation | None
    node: Any
    value: int | None  # if it is a counter


def parts(value: Any) -> Any:
    """The sequence or dictionary of what is in it, if anything is."""
    if isinstance(value, list | tuple | dict):
        return value if len(value) < _TABLE else None
    return None if isinstance(value, _CLOSED) else getattr(value, "__dict__", None)


def items(inside: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(inside, dict):
        return ((key, item) for key, item in inside.items() if key not in _UNCHANGING)
    return enumerate(inside)


def fetch(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if isinstance(value, list | tuple | dict) else vars(value)[key]
    return value


def walk(roots: Any) -> Iterator[tuple[Path, Any]]:
    """Everything inside, each container before its contents and only once."""
    pending: list[tuple[Path, Any]] = [((), roots)]
    entered = set()
    while pending:
        path, value = pending.pop()
        yield path, value
        inside = parts(value)
        if inside and id(value) not in entered and len(path) < _DEPTH:
            entered.add(id(value))
            pending += reversed([((*path, key), item) for key, item in items(inside)])


def look(value: Any) -> Any:
    """What to remember of it. A container is only its identity, for it may hold tensors."""
    if type(value) is int or type(value) in PLAIN:
        return value
    if isinstance(value, list | dict) and len(value) >= _TABLE:
        return (type(value), id(value), len(value))
    if not isinstance(value, torch.Tensor) or not is_plain(value):
        return (type(value), id(value))
    buffer = buffer_of(value)
    held, count = buffer.held and buffer.held[1], count_in(value)
    return Seen(weakref.ref(value), tuple(value.shape), held, buffer.node, count)


def count_in(tensor: torch.Tensor) -> int | None:
    is_counter = tensor.dtype in (torch.int64, torch.int32) and tensor.numel() == 1
    whole = is_counter and buffer_of(tensor).nbytes == tensor.itemsize
    return int(values.read(tensor)[0]) if whole and values.is_exact(tensor) else None


def measure(value: Any) -> tuple[int, ...] | None:
    """The numbers in it that may grow from one token to the next."""
    if type(value) is int:
        return (value,)
    if type(value) is Seen:
        return value.shape
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None
