"""The values that a call read on the host, and whether another call would read the same.

A model that asks `mask.all()` may go two ways with inputs of one shape. The few operators that
led to such a value are kept, and computed again from each new call's inputs.
"""

import copy
import ctypes
from collections.abc import Sequence

import torch

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.values import Node, Ref
from trainprobe.gpu.replay.templates import Unrepeatable

_STEPS = 32


class Reads:
    def __init__(self, sources: Sequence[torch.Tensor]) -> None:
        """`sources` are the call's inputs and the model's own tensors."""
        self.results: list[torch.Tensor] = []
        self._sources: dict[tuple[Node, int], tuple[int, int]] = {}
        for position, tensor in enumerate(sources):
            if not tensor.is_cpu and values.is_exact(tensor):
                ref = values.freeze(tensor)
                self._sources[ref.node, ref.slot] = position, ref.offset
        self._recipes: dict[Node, Node] = {}  # copies, since computing a node clears its recipe
        self._used: set[tuple[Node, int]] = set()
        self._refs: list[Ref] = []
        self._readers: list[str] = []  # the module that read each
        self._is_lost = False
        self._positions: list[int] = []
        self._outcomes: dict[object, bool] = {}  # the last, since masks often repeat

    @property
    def positions(self) -> set[int]:
        """Of the sources that decide what is read."""
        return {position for position, _ in self._sources.values()}

    def heard(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            return
        ref = values.freeze(tensor)
        recipes: dict[Node, Node] = {}
        used = set()
        pending = [ref] if ref.node.exact else []
        while pending and len(recipes) <= _STEPS:
            step = pending.pop()
            node = step.node
            if (node, step.slot) in self._sources:
                used.add((node, step.slot))
            elif node.call is not None and node not in recipes:
                recipes[node] = copy.copy(node)
                pending += node.inputs
        plans = [node.plan for node in recipes if node.plan]
        if not ref.node.exact or any(plan.rules.heavy for plan in plans):
            return  # what layers computed means nothing
        if pending or any(plan.random for plan in plans):
            self._is_lost = True
        else:
            self._recipes |= recipes
            self._used |= used
            self._refs.append(ref)
            self._readers.append(card.ledger.where()[1])

    def close(self) -> None:
        if self._is_lost:
            raise Unrepeatable
        self._sources = {key: self._sources[key] for key in self._used}
        self._positions = sorted(self.positions)
        self.results = [_computed(ref).clone() for ref in self._refs]

    def hold(self, sources: Sequence[torch.Tensor]) -> bool:
        """Whether a call with these would read the same values."""
        if not self._refs:
            return True
        if not all(values.is_exact(sources[position]) for position in self._positions):
            return False
        key = tuple([_contents(sources[position]) for position in self._positions])
        if None not in key and key in self._outcomes:
            return self._outcomes[key]
        self._outcomes = {key: self._computes_the_same(sources)}
        return self._outcomes[key]

    def _computes_the_same(self, sources: Sequence[torch.Tensor]) -> bool:
        made: dict[Node, Node] = {}
        again = (_computed(self._again(ref, sources, made)) for ref in self._refs)
        return all(map(torch.equal, again, self.results))

    def _again(self, ref: Ref, sources: Sequence[torch.Tensor], made: dict[Node, Node]) -> Ref:
        """Not a closure: one that calls itself would keep the inputs until garbage is collected."""
        if source := self._sources.get((ref.node, ref.slot)):
            now = values.freeze(sources[source[0]])
            offset = ref.offset + now.offset - source[1]
            return ref._replace(node=now.node, slot=now.slot, nbytes=now.nbytes, offset=offset)
        if ref.node not in self._recipes:
            return ref
        if ref.node not in made:
            node = made[ref.node] = copy.copy(self._recipes[ref.node])
            node.inputs = [self._again(each, sources, made) for each in node.inputs]
            node.storages = {}
        return ref._replace(node=made[ref.node])

    def may_be_sizes(self) -> bool:
        """As when it counts the graphs in a batch, which the shapes of its inputs do not show."""
        return any(map(_may_be_a_size, self.results))

    def readers_of_other_sizes(self, other: "Reads") -> set[str]:
        """The modules that went by another count or mask there, as for tokens that have labels."""
        both = zip(self._readers, self.results, other.results, strict=False)
        sizing = ((name, a, b) for name, a, b in both if a.numel() > 1 or _may_be_a_size(a))
        return {name for name, a, b in sizing if not torch.equal(a, b)}

    def agrees_with(self, other: "Reads") -> bool:
        ours, theirs = self.results, other.results
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def nodes_of(tensors: Sequence[torch.Tensor]) -> list[object]:
    """Something for each tensor that changes whenever it is written."""
    return [values.freeze(tensor).node for tensor in tensors]


def _may_be_a_size(read: torch.Tensor) -> bool:
    return not read.is_floating_point() and bool((read > 1).any())


def _contents(tensor: torch.Tensor) -> tuple[int, bytes] | None:
    """None unless they are at hand, as they are for what was uploaded."""
    ref = values.freeze(tensor)
    if (storage := ref.node.storages.get(ref.slot)) is None:
        return None
    return ref.offset, ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _computed(ref: Ref) -> torch.Tensor:
    with host.plain_torch():
        values._settle(ref)
        return ref.over(values._storage(ref))
