"""A recording for inputs that are smaller than some that have run, as padded batches often are.

It cannot raise the peak, so only its outputs' shapes must be right. Its time and its memory are
read off between those of its neighbours.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay.memo import Memo

_EVIDENCE = 5  # recordings of different sizes, all with the same operators

Sizes = tuple[tuple[Sequence[int], Any], ...]  # the shape and the strides of each input
Dims = tuple[int, ...]


def derive(recorded: Mapping[Sizes, Memo], sizes: Sizes) -> Memo | None:
    if len(recorded) < _EVIDENCE:
        return None
    wanted, known = _dims(sizes), {_dims(key): memo for key, memo in recorded.items()}
    larger = [
        dims
        for dims in known
        if all(a >= b > 1 or a == b for a, b in zip(dims, wanted, strict=True))
    ]
    ready = [d for d in larger if (b := known[d].backward) is None or b.can_skip]
    if not ready or wanted in known:
        return None
    upper = known[min(ready, key=math.prod)]
    if upper.reads is not None and upper.reads.may_be_sizes():
        return None
    alike = {dims: memo for dims, memo in known.items() if _is_alike(memo, upper)}
    if len(alike) < max(_EVIDENCE, 0.8 * len(known)) or not _were_varied(list(alike), wanted):
        return None
    if (shapes := _output_shapes(alike, wanted)) is None:
        return None
    points = {_elements(key): memo for key, memo in recorded.items() if _is_alike(memo, upper)}
    memory = _share(points, _elements(sizes), upper, lambda memo: memo.work.rise)
    time = _share(points, _elements(sizes), upper, lambda m: card.clock.seconds(m.work.index()))
    outputs = upper.outputs.resized(shapes)
    return replace(upper, outputs=outputs, reads=None, memory=memory, time=time, lasting=[])


def _dims(sizes: Sizes) -> Dims:
    return tuple(size for shape, _ in sizes for size in shape)


def _elements(sizes: Sizes) -> int:
    return sum(math.prod(shape) for shape, _ in sizes)


def _is_alike(memo: Memo, other: Memo) -> bool:
    ours, theirs = memo.outputs, other.outputs
    if memo.work.names != other.work.names or len(ours.views) != len(theirs.views):
        return False
    if memo.reads is None or other.reads is None:
        return memo.reads is other.reads
    return memo.reads.agrees_with(other.reads)


def _were_varied(known: list[Dims], wanted: Dims) -> bool:
    """An axis that has always had one size says nothing about another."""
    return all(
        size in sizes or len(set(sizes)) > 2 for size, *sizes in zip(wanted, *known, strict=True)
    )


def _output_shapes(known: Mapping[Dims, Memo], wanted: Dims) -> list[Dims] | None:
    """Each axis must have been constant, or a multiple of an input's axis."""
    shapes = []
    for views in zip(*(memo.outputs.views for memo in known.values()), strict=True):
        axes = zip(*(view.shape for view in views), strict=False)
        shape = [_axis(sizes, list(known), wanted) for sizes in axes]
        if None in shape:
            return None
        shapes.append(tuple(size or 0 for size in shape))
    return shapes


def _axis(sizes: Dims, known: list[Dims], wanted: Dims) -> int | None:
    if len(set(sizes)) == 1:
        return sizes[0]
    answers = set()
    for size, *given in zip(wanted, *known, strict=True):
        factor = sizes[0] // max(given[0], 1)
        if all(a == b * factor for a, b in zip(sizes, given, strict=True)):
            answers.add(size * factor)
    return answers.pop() if len(answers) == 1 else None


def _share(
    points: Mapping[int, Memo], at: int, upper: Memo, measure: Callable[[Memo], float]
) -> float:
    """Of the larger recording's measure. Below the smallest one, it stays at that one's."""
    high = min(size for size in points if size >= at)
    low = max((size for size in points if size <= at), default=high)
    between = (at - low) / (high - low) if high > low else 0
    value = measure(points[low]) * (1 - between) + measure(points[high]) * between
    return round(min(value / (measure(upper) or 1), 1.0), 3) or 1.0
