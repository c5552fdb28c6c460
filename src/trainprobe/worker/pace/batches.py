"""The shapes of batches, and the search for the largest."""

import math
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.worker.nesting import field_of, leaves

Shapes = list[tuple[str, tuple[int, ...]]]  # each tensor's place in the batch, and its shape

_KEPT = 4


def shapes(batch: Any) -> Shapes:
    found: Shapes = []
    for path, leaf in leaves(batch, _is_row):
        place = field_of(path)
        if isinstance(shape := getattr(leaf, "shape", None), tuple):
            found.append((place, tuple(shape)))
        elif _is_row(leaf):
            found.append((place, (len(leaf),)))
        elif hasattr(leaf, "to") and not isinstance(leaf, torch.nn.Module):  # such as a graph
            found += [(f"{place}.{at}", size) for at, size in shapes(getattr(leaf, "__dict__", 0))]
    return found


def _is_row(value: Any) -> bool:
    """A list of numbers, or text, whose tokens will be about proportional."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], int | float)
    return isinstance(value, str)


class Extremes:
    """Keeps the batches that hold a record: most elements, or longest along any axis.

    Both ends matter: a few long sequences and many short ones strain different layers.
    """

    def __init__(self) -> None:
        self._first: dict[Any, int] = {}
        self._records: dict[Any, tuple[int, Any]] = {}

    def add(self, batch: Any, keep: Callable[[], Any] = lambda: None) -> bool:
        """Whether it holds a record. `keep` gives what `unseen` is to return for it."""
        sizes = _measures(shapes(batch))
        self._first = self._first or sizes
        records = [key for key, size in sizes.items() if size > self._records.get(key, (-1,))[0]]
        kept = keep() if records else None
        self._records.update((key, (sizes[key], kept)) for key in records)
        return bool(records)

    def unseen(self) -> list[Any]:
        """The record holders that were kept, by how far they exceed the first batch."""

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


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
