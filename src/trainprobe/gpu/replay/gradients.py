"""The backward pass of a recorded call: measured where it runs, and stood in for by one node."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import Layout, new_tensor
from trainprobe.gpu.replay import debts
from trainprobe.gpu.replay.debts import Saved, Spares
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.gpu.replay.work import Meter, Work

_apply = vars(torch._C._FunctionBase)["apply"]


@dataclass(eq=False)
class Weights:
    """The weights that a call's backward pass reaches. Calls of one model share it."""

    tensors: Sequence[torch.Tensor]
    spares: Spares | None = None
    passes: int = 0  # that were recorded


@dataclass(eq=False)
class Backward:
    """What is known about the backward pass of calls with one signature."""

    weights: Weights
    # Making gradients takes other memory than adding to them. The key says which it did.
    works: dict[bool, Work] = field(default_factory=dict)
    is_plain: bool = True  # never reached by autograd.grad, nor with create_graph
    is_unused: bool = False  # its graph has been dropped without one
    is_due: bool = False  # a skipped one had to be estimated

    @property
    def can_skip(self) -> bool:
        spares = self.weights.spares
        if not self.works:
            return self.is_plain and self.is_unused
        return self.is_plain and not self.is_due and spares is not None


class Engine:
    """Follows each `backward()`. `on_surprise` is for a pass that no recording can stand in for."""

    def __init__(self, on_surprise: Callable[[], NoReturn]) -> None:
        self.on_surprise = on_surprise
        self.is_running = False
        self.is_dry = False  # the pass is accounted for as a whole, and has no gradients
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()  # recorded, and not yet passed
        self._current: tuple[Graph, Meter, bool] | None = None
        self._reached: dict[Weights, bool] = {}  # with whether their gradients were cleared
        self._tick = 0

    def begin(self) -> None:
        self.is_running = True
        debts.settle() if self.graphs else debts.refresh()
        self._tick = card.ledger.tick

    def end(self, whole: bool) -> None:
        self.leave(None if whole else False)
        for weights, was_cleared in self._reached.items():
            weights.passes += 1
            is_wanted = weights.passes > 1 and (was_cleared or weights.spares is None)
            if whole and is_wanted and _are_dense(weights.tensors):
                weights.spares = Spares(weights.tensors, self._tick if was_cleared else 0)
        self.is_running, self._reached = False, {}

    def enter(self, graph: "Graph") -> None:
        """The engine has come to one of a recorded call's outputs."""
        if not self.is_running or torch.is_grad_enabled():
            graph.backward.is_plain = False
        elif graph in self.graphs:
            self.leave()
            self.graphs.discard(graph)
            weights = graph.backward.weights
            fresh = weights not in self._reached and any(w.grad is None for w in weights.tensors)
            self._reached.setdefault(weights, fresh)
            self._current = graph, Meter(), fresh

    def leave(self, which: Any = None) -> None:
        """The engine has come to an input of `which`, or to something else altogether."""
        if self._current is not None and which in (None, False, self._current[0].backward):
            (graph, meter, fresh), self._current = self._current, None
            if which is not False:
                graph.backward.works[fresh] = meter.stop()
                graph.backward.is_due = False


class Graph:
    """Lives as long as the autograd graph of one recorded call."""

    def __init__(self, engine: Engine, backward: Backward) -> None:
        self.backward = backward
        self._engine = weakref.ref(engine)
        engine.graphs.add(self)

    def follow(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        engine, backward = self._engine(), self.backward
        assert engine is not None
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: engine.enter(self))
        for tensor in inputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: engine.leave(backward))

    def __del__(self) -> None:
        self.backward.is_unused = True


def next_node() -> int:
    """The number that the next node of any graph will get."""
    return torch.autograd._get_sequence_nr()


def reach(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], first: int
) -> tuple[list[int], list[torch.Tensor]]:
    """The positions of the inputs, and the other leaves, that gradients would flow to."""
    nodes = {(t.grad_fn, t.output_nr): i for i, t in enumerate(inputs) if t.grad_fn is not None}
    leaves = {id(t): i for i, t in enumerate(inputs) if t.grad_fn is None}
    linked, others = set(), []
    for node, number in _ends([t.grad_fn for t in outputs if t.grad_fn is not None], first):
        leaf = getattr(node, "variable", None)
        position = nodes.get((node, number)) if leaf is None else leaves.get(id(leaf))
        if position is not None:
            linked.add(position)
        elif leaf is None:  # it used a result from elsewhere, which a signature does not see
            raise Unrepeatable
        else:
            others.append(leaf)
    return sorted(linked), others


def _ends(pending: list[Any], first: int) -> Iterator[tuple[Any, int]]:
    seen = set()
    while pending:
        for node, number in pending.pop().next_functions:
            if node is None or (node, number) in seen:
                continue
            seen.add((node, number))
            if hasattr(node, "variable") or node._sequence_nr() < first:
                yield node, number
            else:
                pending.append(node)


def _are_dense(weights: Sequence[torch.Tensor]) -> bool:
    return all(w.grad is None or w.grad.layout == torch.strided for w in weights)


@dataclass
class Skip:
    """One skipped call, as its node needs it."""

    engine: Engine
    backward: Backward
    allocate: Callable[[], list[torch.Tensor]]
    differentiable: list[bool]  # for each output
    saved_outputs: list[int]
    saved_inputs: list[torch.Tensor]
    saved: Saved | None
    memory: float  # its shares of the recorded call's
    time: float

    def form(self) -> tuple[Any, ...] | None:
        """What its backward pass would now do, if that has been seen."""
        spares = self.backward.weights.spares
        if spares is None or (work := self.backward.works.get(spares.are_cleared)) is None:
            return None
        return work.index(self.time), work.rise, self.memory, self.saved and self.saved.nbytes


def apply(function: Any, *args: Any) -> Any:
    """`function.apply`, without its layers in Python."""
    return _apply.__get__(None, function)(*args)


class SkippedCall(torch.autograd.Function):
    """`anchor` stands for the weights: a node for each would cost more than the rest."""

    @staticmethod
    def forward(ctx: Any, skip: Skip, anchor: torch.Tensor, *linked: torch.Tensor) -> Any:
        outputs = skip.allocate()
        ctx.skip, ctx.layouts = skip, [Layout.of(tensor) for tensor in linked]
        ctx.set_materialize_grads(False)
        if skip.saved_inputs or skip.saved_outputs:
            ctx.save_for_backward(*skip.saved_inputs, *(outputs[i] for i in skip.saved_outputs))
            skip.saved_inputs = []
        if not all(skip.differentiable):
            pairs = zip(outputs, skip.differentiable, strict=True)
            ctx.mark_non_differentiable(*(tensor for tensor, flag in pairs if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        skip: Skip = ctx.skip
        known, spares = skip.backward, skip.backward.weights.spares
        if not (skip.engine.is_running and known.works and spares) or torch.is_grad_enabled():
            skip.engine.on_surprise()
        if not skip.engine.is_dry:
            skip.engine.leave()
            if (work := known.works.get(spares.are_cleared)) is None:
                work, known.is_due = known.works[not spares.are_cleared], True
            work.skip(skip.memory, skip.time)
        if skip.saved and not torch._C._autograd._get_current_graph_task_keep_graph():
            skip.saved.release()
        spares.attach()
        return None, None, *[None if skip.engine.is_dry else _unknown(each) for each in ctx.layouts]


def _unknown(like: Layout) -> torch.Tensor:
    dense = torch.empty(like.shape, dtype=like.dtype, device="meta")
    tensor = new_tensor(Layout.of(dense))
    values.forget(tensor)
    return tensor
