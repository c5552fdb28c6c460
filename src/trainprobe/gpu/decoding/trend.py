"""Later steps, from how three in a row differed.

A skipped step still takes and frees its large and its growing blocks, in their order, so the
allocator fragments as it would. It leaves tensors of the right shapes, with unknown values.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch

from trainprobe.gpu.decoding import state
from trainprobe.gpu.decoding.state import Path
from trainprobe.gpu.decoding.step import Form, Step
from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import new_storage, span, storage_of, view_of
from trainprobe.gpu.replay import debts

_LARGE = 1 << 20  # bytes in a temporary that matters even if it does not grow
_AHEAD = 128  # a cache is given room for this fraction more, so that most tokens need no new one
_UNNOTICED = 1 << 18  # bytes of growth, an eighth of what the allocator rounds large blocks to
_ROUND_LENGTHS = [1 << power for power in range(9, 40)]  # windows that no attribute shows

Curve = tuple[int, int, int]  # the last value, its last rise, and how that rose


def _curve(first: int, second: int, third: int) -> Curve:
    return third, third - second, third - 2 * second + first


def _at(curve: Curve, n: int) -> int:
    return curve[0] + n * curve[1] + n * (n + 1) // 2 * curve[2]


def _smooth(curve: Curve) -> Curve:
    """A size is linear or quadratic in the length. One that jumps is padded, and soon stops."""
    _, rise, bend = curve
    return curve if 0 <= bend < rise or not bend else (curve[0], 0, 0)


def trend_of(steps: Sequence[Step]) -> "Trend | None":
    first, second, last = steps
    if not (first.is_like(last) and second.is_like(last)):
        return None
    rises = {}
    for path, numbers in last.given.items():
        rows = first.given[path], second.given[path], numbers
        if len(set(map(len, rows))) > 1 or any(
            a + c != 2 * b for a, b, c in zip(*rows, strict=True)
        ):
            return None
        if rows[1] != numbers or len(path) == 2:  # all of the call's own arguments are checked
            rises[path] = tuple(c - b for b, c in zip(rows[1], numbers, strict=True))
    is_moving = last.writes or any(map(any, rises.values()))
    return Trend(steps, rises) if is_moving else None


class Trend:
    def __init__(self, steps: Sequence[Step], rises: dict[Path, tuple[int, ...]]) -> None:
        last = self._last = steps[-1]
        self.work, self._rises, self._n = last.work, rises, 0
        self._numbers = list(map(_curve, *(step.numbers for step in steps)))
        self._sizes = [_smooth(curve) for curve in map(_curve, *(step.sizes for step in steps))]
        freed = {number for kind, number in last.events if kind == "give"}
        minor = {n for n in freed if self._sizes[n][0] < _LARGE and self._sizes[n][1] <= 0}
        self._events = [(kind, what) for kind, what in last.events if what not in minor]
        self._kept = set(range(len(last.sizes))) - freed
        dropped = {what for kind, what in last.events if kind == "drop"}
        homes = {form[1]: path for path, form in last.writes if form[0] == "tensor"}
        growing = [number for number in self._kept if self._sizes[number][1] > 0]
        # Blocks that grow where they are, each in place of one that the step lets go.
        self._caches = {number: homes[number] for number in growing if homes.get(number) in dropped}
        self._has_room_ahead = len(self._caches) == len(growing)
        self._replaced = {path for path, form in last.writes} & dropped
        self._borrowed = _borrowed([last.output, *(form for _, form in last.writes)])
        pairs = (pair for p, up in rises.items() for pair in zip(last.given[p], up, strict=True))
        self._lengths = {length for length, rise in pairs if rise == 1}
        fixed = (found[0] for p, found in last.given.items() if len(found) == 1 and p not in rises)
        self._limits = sorted({*fixed, *_ROUND_LENGTHS})

    def lengths(self) -> list[int]:
        """The numbers that count tokens, as the next step will meet them."""
        return [length + self._n + 1 for length in self._lengths]

    def until_limit(self) -> int:
        """Tokens until a length nears a number that may be a sliding window or a maximum."""
        gaps = (self._limits[bisect_left(self._limits, n - 1)] - 2 - n for n in self.lengths())
        return min(gaps, default=_ROUND_LENGTHS[-1])

    def expects(self, roots: list[Any]) -> bool:
        n, last = self._n + 1, self._last
        try:
            return all(state.fetch(roots, p) == v for p, v in last.settings.items()) and all(
                state.measure(state.fetch(roots, path))
                == tuple([x + n * rise for x, rise in zip(last.given[path], up, strict=True)])
                for path, up in self._rises.items()
            )
        except (LookupError, TypeError, RuntimeError):  # the arguments have another structure
            return False

    def foresaw(self, step: Step) -> bool:
        """Whether a step that ran in full, in place of the next, left what was expected."""
        self._n += 1
        self.work, last = step.work, self._last
        expected = [_at(curve, self._n) for curve in self._numbers]
        return len(step.writes) == len(last.writes) and step.numbers == expected

    def stride(self) -> int:
        """How many tokens may go by at once, without the allocator behaving otherwise."""
        growth = max((rise for _, rise, _ in self._sizes), default=0)
        return max(_UNNOTICED // max(growth, 1), max(self.lengths(), default=0) // _AHEAD, 1)

    def skip(self, roots: list[Any], tokens: int = 1) -> Any:
        """The output of the last of that many steps. The time of the others is left out."""
        self._n += tokens
        debts.settle()
        card.sequence.append(self.work.index())
        storages: dict[Any, Any] = {p: storage_of(state.fetch(roots, p)) for p in self._borrowed}
        if tokens > 1 or not self._reuse(roots, storages):
            self._allocate(roots, storages, self._has_room_ahead and tokens == 1)
        builder = _Builder(roots, storages, [_at(curve, self._n) for curve in self._numbers])
        for path, form in self._last.writes:
            builder.write(path, form)
        return builder.build(self._last.output)

    def _reuse(self, roots: list[Any], storages: dict[Any, Any]) -> bool:
        if not (self._caches and self._has_room_ahead):
            return False
        roomy = {n: storage_of(state.fetch(roots, path)) for n, path in self._caches.items()}
        if any(found.buffer.nbytes < _at(self._sizes[n], self._n) for n, found in roomy.items()):
            return False
        storages |= roomy
        storages |= {n: new_storage(self._sizes[n][0]) for n in self._kept - roomy.keys()}
        return True

    def _allocate(self, roots: list[Any], storages: dict[Any, Any], with_room: bool) -> None:
        ledger, stream = card.ledger, card.thread.stream
        ahead = max(self.lengths(), default=0) // _AHEAD if self._caches else 0
        n = self._n + ahead * with_room
        held: dict[int, Any] = {}
        try:
            for kind, what in self._events:
                if kind == "give":
                    ledger.give_back(held.pop(what))
                elif kind == "drop":
                    if what in self._replaced:
                        _store(roots, what, None)
                elif what in self._kept:
                    storages[what] = new_storage(max(_at(self._sizes[what], n), 1))
                else:
                    held[what] = ledger.take(max(_at(self._sizes[what], n), 1), stream)
        finally:
            for block in held.values():
                ledger.give_back(block)


def _borrowed(forms: list[Form]) -> set[Path]:
    """The places of old tensors that new ones are views of."""
    found = {form[1] for form in forms if form[0] == "tensor" and isinstance(form[1], tuple)}
    inner = [part for form in forms if form[0] == "container" for _, part in form[2]]
    return found | _borrowed(inner) if inner else found


def _store(roots: list[Any], path: Path, value: Any) -> None:
    state.parts(state.fetch(roots, path[:-1]))[path[-1]] = value


class _Builder:
    def __init__(self, roots: list[Any], storages: dict[Any, Any], numbers: list[int]) -> None:
        self._roots, self._storages, self._numbers = roots, storages, numbers

    def write(self, path: Path, form: Form) -> None:
        if form[0] == "stale":
            values.forget(state.fetch(self._roots, path))
        elif form[0] == "count":
            counter = state.fetch(self._roots, path)
            now = torch.full(
                counter.shape, self._numbers[form[1]], dtype=counter.dtype, device="cpu"
            )
            values.assign(counter, now, exact=True)
        else:
            _store(self._roots, path, self.build(form))

    def build(self, form: Form) -> Any:
        kind, what = form[:2]
        if kind == "tensor":
            return self._tensor(*form[1:])
        if kind == "integer":
            return self._numbers[what]
        if kind == "same":
            return state.fetch(self._roots, what)
        if kind == "constant":
            return what
        return _container(what, {key: self.build(part) for key, part in form[2]})

    def _tensor(self, source: Any, dtype: torch.dtype, at: int, rank: int) -> torch.Tensor:
        offset, *rest = self._numbers[at : at + 1 + 2 * rank]
        shape, stride, storage = rest[:rank], rest[rank:], self._storages[source]
        if (needed := (offset + span(shape, stride)) * dtype.itemsize) > storage.buffer.nbytes:
            storage = self._storages[source] = new_storage(needed)
        if isinstance(source, int):
            storage.buffer.node = None
        return view_of(storage, dtype, shape, stride, offset)


def _container(kind: Any, contents: dict[Any, Any]) -> Any:
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(contents.values())
    if issubclass(kind, dict):  # transformers' outputs are dataclasses as well
        return kind(**contents) if hasattr(kind, "__dataclass_fields__") else kind(contents)
    made = kind.__new__(kind)
    vars(made).update(contents)
    return made
