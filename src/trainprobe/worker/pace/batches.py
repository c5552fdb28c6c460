"""The shapes of batches, and the search for the largest."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Shapes = list[tuple[str, tuple[int, ...]]]  # each tensor's place in the batch, and its shape

_KEPT = 4
_DEPTH = 6


def shapes(batch: Any) -> Shapes:
    return list(_walk(batch, "", 0))


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    shape = getattr(value, "shape", None) if not isinstance(value, Mapping) else None
    if isinstance(shape, tuple):
        yield path, tuple(shape)
    elif isinstance(value, str):  # its tokens will be about proportional
        yield path, (len(value),)
    elif depth >= _DEPTH:
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _walk(item, f"{path}.{key}", depth + 1)
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], int | float):
            yield path, (len(value),)
            return
        for position, item in enumerate(value):  # the outermost list holds fields, not samples
            yield from _walk(item, f"{path}.{position if depth == 0 else ''}", depth + 1)
    elif dataclasses.is_dataclass(value) or hasattr(value, "to"):
        yield from _walk(getattr(value, "__dict__", None), path, depth + 1)


def first_tensor(value: Any, depth: int = 0) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    items = value.values() if isinstance(value, Mapping) else value
    if depth < _DEPTH and isinstance(value, Mapping | list | tuple):
        return next((t for i in items if (t := first_tensor(i, depth + 1)) is not None), None)
    return None


def tensor_bytes(value: Any, depth: int = 0) -> int:
    """Of the tensors in a checkpoint."""
    if isinstance(value, torch.Tensor):
        return 0 if torch.nn.parameter.is_lazy(value) else value.numel() * value.element_size()
    if isinstance(value, torch.nn.Module):
        value = [*value.parameters(), *value.buffers()]
    if depth < _DEPTH and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return sum(tensor_bytes(item, depth + 1) for item in items)
    return 0


class Extremes:
    """Keeps the batches that hold a record: most elements, or longest along any axis.

    Both ends matter: a few long sequences and many short ones strain different layers.
    """

    def __init__(self) -> None:
        self.count = 0
        self.varies = False
        self._first: dict[Any, int] = {}
        self._records: dict[Any, tuple[int, Any]] = {}

    def add(self, batch: Any, keep: bool) -> None:
        """`keep` is False for a batch that is being run anyway."""
        sizes = _measures(shapes(batch))
        self.count += 1
        self._first = self._first or sizes
        # A smaller last batch is no variation worth reporting.
        self.varies |= any(size > self._first.get(key, 0) for key, size in sizes.items())
        for key, size in sizes.items():
            if size > self._records.get(key, (-1, None))[0]:
                self._records[key] = (size, batch if keep else None)

    def unseen(self) -> list[Any]:
        """The record holders that have not been run, by how far they exceed the first batch."""

        def excess(key: Any) -> float:
            return math.inf if key == "all" else self._records[key][0] / (self._first.get(key) or 1)

        holders = (self._records[key][1] for key in sorted(self._records, key=excess, reverse=True))
        return list({id(batch): batch for batch in holders if batch is not None}.values())[:_KEPT]


def _measures(found: Shapes) -> dict[Any, int]:
    sizes: dict[Any, int] = {"all": 0}
    for path, shape in found:
        sizes["all"] += math.prod(shape)
        sizes[path] = sizes.get(path, 0) + math.prod(shape)
        for axis, size in enumerate(shape):
            sizes[path, axis] = max(sizes.get((path, axis), 0), size)
    return sizes
