"""Moving a batch of any nesting to the device."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Noise:
    """A random tensor that `move` draws on the device, so a large batch costs the host nothing."""

    shape: tuple[int, ...]
    classes: int | None = None  # integers below this; otherwise normal floats
    dtype: torch.dtype | None = None  # of the floats, unless `move` is given one


def move(
    batch: Any, device: str, dtype: torch.dtype | None = None, channels_last: bool = False
) -> Any:
    """The same nesting on `device`. `dtype` and `channels_last` apply to floats only."""

    def layout(rank: int) -> dict[str, Any]:
        wanted = channels_last and rank in CHANNELS_LAST
        return {"memory_format": CHANNELS_LAST[rank]} if wanted else {}

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Noise):
            if leaf.classes is not None:
                return torch.randint(leaf.classes, leaf.shape, device=device)
            options = {"dtype": dtype or leaf.dtype, **layout(len(leaf.shape))}
            return torch.empty(leaf.shape, device=device, **options).normal_()
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            return leaf.to(device=device, dtype=dtype or leaf.dtype, **layout(leaf.dim()))
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(place, batch)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Every tensor in a nesting of mappings, sequences and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting, with `change` applied to whatever can move between devices."""
    if isinstance(value, Mapping):
        entries = {key: map_leaves(change, item) for key, item in value.items()}
        # A tokenizer's BatchEncoding keeps its attribute access.
        kind: Any = type(value) if hasattr(value, "to") else dict
        return kind(entries)
    if hasattr(value, "to") or isinstance(value, Noise):  # tensors, packed sequences, graphs
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_leaves(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        changed = {name: map_leaves(change, getattr(value, name)) for name in names}
        return dataclasses.replace(value, **changed)
    return value
