"""Walks values nested in mappings, sequences and dataclasses.

torch's pytree would stop at what is not registered with it, such as a tokenizer's batch.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_DEPTH = 12  # a checkpoint or a configuration may contain itself
_INDEX = re.compile(r"\.\d+")

IsLeaf = Callable[[Any], bool]


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def leaves(
    value: Any, is_leaf: IsLeaf = is_tensor, path: str = "", depth: int = _DEPTH
) -> Iterator[tuple[str, Any]]:
    """Everything in the nesting, with its dotted path. Nothing that `is_leaf` is opened."""
    items = None if is_leaf(value) or not depth else _items(value)
    if items is None:
        yield path, value
    for key, item in items or ():
        yield from leaves(item, is_leaf, f"{path}.{key}" if path else str(key), depth - 1)


def field_of(path: str) -> str:
    """A batch's outermost list holds fields. Those inside it hold samples of one field."""
    return _INDEX.sub("", path)


def tensors(value: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value) if is_tensor(leaf)}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for _, leaf in leaves(value) if is_tensor(leaf))


def first_tensor(value: Any) -> torch.Tensor | None:
    return value if isinstance(value, torch.Tensor) else next(tensors_in(value), None)


def mapped(change: Callable[[Any], Any], value: Any, is_leaf: IsLeaf = is_tensor) -> Any:
    """The same nesting with `change` applied to all that `is_leaf`, in the order of `leaves`."""
    if is_leaf(value):
        return change(value)
    items = _items(value)
    if items is None or not any(is_leaf(leaf) for _, leaf in leaves(value, is_leaf)):
        return value
    changed = {key: mapped(change, item, is_leaf) for key, item in items}
    if dataclasses.is_dataclass(value):
        return type(value)(**changed)  # type: ignore[misc]
    if isinstance(value, Mapping):
        kind: Any = type(value) if hasattr(value, "to") else dict  # a tokenizer's keeps its class
        return kind(changed)
    if hasattr(value, "_fields"):
        return type(value)(*changed.values())
    return type(value)(changed.values())


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init]
    return None
