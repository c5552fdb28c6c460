"""One call that ran in full: the memory that it took, and what it left in Python.

It is kept as a form, which stays the same from token to token, and the numbers that go in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from trainprobe.gpu.decoding import state
from trainprobe.gpu.decoding.state import Path, Seen
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import buffer_of
from trainprobe.gpu.replay import debts
from trainprobe.gpu.replay.memo import is_plain
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.gpu.replay.work import Meter, Work
from trainprobe.records.activity import Allocation

Form = tuple[Any, ...]  # a kind, and then what that kind needs; see `_Describer.form`


@dataclass
class Step:
    work: Work
    given: dict[Path, tuple[int, ...]]  # the shapes and integers that it met
    settings: dict[Path, Any]  # and the other plain values in its arguments
    events: list[tuple[str, Any]]  # "take" or "give" a block by its number, or "drop" a path
    sizes: list[int]  # of the blocks
    writes: list[tuple[Path, Form]]
    output: Form
    numbers: list[int]  # that the forms point into

    def is_like(self, other: "Step") -> bool:
        return self.given.keys() == other.given.keys() and all(
            getattr(self, name) == getattr(other, name)
            for name in ("settings", "events", "writes", "output")
        )


def record(roots: list[Any], call: Callable[[], Any]) -> tuple[Any, Step | None]:
    """The call's output, and its step unless it did something that cannot be done again."""
    debts.settle()
    before = {path: state.look(value) for path, value in state.walk(roots)}
    first, meter = len(card.ledger.allocations), Meter()
    output = call()
    try:
        if not meter.is_whole:
            raise Unrepeatable
        work, born = meter.stop(), card.ledger.allocations[first:]
        return output, _Describer(roots, before, born).step(work, output)
    except Unrepeatable:
        return output, None


class _Describer:
    def __init__(self, roots: list[Any], before: dict[Path, Any], born: list[Allocation]) -> None:
        self._roots, self._before = roots, before
        self._born = [each for each in born if each.died is not None or each.role != "workspace"]
        self._blocks = {id(each): number for number, each in enumerate(self._born)}
        tensors = {path: seen for path, seen in before.items() if type(seen) is Seen}
        self._old = {id(seen.allocation): path for path, seen in tensors.items()}
        self._dropped = [
            (seen.allocation.died, path)
            for path, seen in tensors.items()
            if seen.allocation and seen.allocation.died is not None
        ]
        self._places: dict[int, Path] = {}  # of what is in the state now, by its id
        self._found: set[int] = set()  # blocks that something holds
        self._numbers: list[int] = []

    def step(self, work: Work, output: Any) -> Step:
        writes = self._writes()
        made = self.form(output)
        if any(b.died is None and number not in self._found for number, b in enumerate(self._born)):
            raise Unrepeatable  # it left memory in some place that cannot be seen from here
        timed: list[tuple[int, str, Any]] = [(tick, "drop", path) for tick, path in self._dropped]
        for number, block in enumerate(self._born):
            timed.append((block.born, "take", number))
            timed += [] if block.died is None else [(block.died, "give", number)]
        events = [event[1:] for event in sorted(timed, key=lambda event: event[0])]
        measured = ((path, state.measure(seen)) for path, seen in self._before.items())
        given = {path: numbers for path, numbers in measured if numbers is not None}
        settings = {p: v for p, v in self._before.items() if len(p) == 2 and type(v) in state.PLAIN}
        sizes = [block.requested for block in self._born]
        return Step(work, given, settings, events, sizes, writes, made, self._numbers)

    def _writes(self) -> list[tuple[Path, Form]]:
        """Each outermost place that holds something else now, and tensors changed in place."""
        writes: list[tuple[Path, Form]] = []
        replaced: Path | None = None
        for path, value in state.walk(self._roots):
            if replaced is not None and path[: len(replaced)] == replaced:
                continue
            old = self._before.get(path, self)
            if type(old) is Seen and old.tensor() is value:
                writes += [(path, form) for form in self._in_place(cast(Any, value), old)]
            elif not self._is_same(path, value, old):
                container = state.fetch(self._roots, path[:-1])
                if isinstance(container, tuple) or (old is self and isinstance(container, list)):
                    raise Unrepeatable
                writes.append((path, self.form(value)))
                replaced = path
            if type(value) not in (int, *state.PLAIN):
                self._places.setdefault(id(value), path)
        return writes

    def _is_same(self, path: Path, value: Any, old: Any) -> bool:
        if isinstance(value, tuple) and old == state.look(value):  # a new one may have its id
            inside = (((*path, i), item) for i, item in enumerate(value))
            return all(self._is_same(at, item, self._before.get(at)) for at, item in inside)
        return old.tensor() is value if type(old) is Seen else bool(old == state.look(value))

    def _in_place(self, tensor: torch.Tensor, old: Seen) -> list[Form]:
        if tuple(tensor.shape) != old.shape:
            raise Unrepeatable
        if buffer_of(tensor).node is old.node:
            return []
        if old.value is not None and (count := state.count_in(tensor)) is not None:
            return [("count", self._keep(count))]
        node = buffer_of(tensor).node  # reading it may have given it a node without a plan
        return [("stale",)] if node is None or node.plan is not None else []

    def form(self, value: Any) -> Form:
        kind = type(value)
        if kind is int:
            return "integer", self._keep(value)
        if kind in state.PLAIN:
            return "constant", value
        if id(value) in self._places:
            return "same", self._places[id(value)]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if (inside := state.parts(value)) is None or callable(value):
            raise Unrepeatable
        return "container", kind, tuple((key, self.form(item)) for key, item in state.items(inside))

    def _tensor(self, tensor: torch.Tensor) -> Form:
        if not is_plain(tensor) or type(tensor) is not torch.Tensor:
            raise Unrepeatable
        held = buffer_of(tensor).held
        key = id(held[1]) if held else None
        source = self._blocks.get(key, self._old.get(key)) if key else None
        if source is None:
            raise Unrepeatable
        if isinstance(source, int):
            self._found.add(source)
        at = self._keep(int(tensor.storage_offset()), *tensor.shape, *tensor.stride())
        return "tensor", source, tensor.dtype, at, tensor.dim()

    def _keep(self, *numbers: int) -> int:
        self._numbers += numbers
        return len(self._numbers) - len(numbers)
