"""All that one call did to the device, recorded so that it can be done again without the call."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainprobe.gpu.device import autocast, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import buffer_of, is_virtual
from trainprobe.gpu.replay import debts, gradients
from trainprobe.gpu.replay.debts import Block, Saved
from trainprobe.gpu.replay.gradients import Backward, Engine, Graph, Skip, SkippedCall
from trainprobe.gpu.replay.reads import Reads, nodes_of
from trainprobe.gpu.replay.templates import Template, Unrepeatable
from trainprobe.gpu.replay.work import Meter, Work
from trainprobe.records.activity import Allocation

Tensors = Sequence[torch.Tensor]

_PYTHON = torch._C.DispatchKey.Python


@dataclass(eq=False)
class Memo:
    work: Work
    outputs: Template
    reads: Reads | None
    written: list[int]  # positions among the inputs, and then the model's own tensors
    backward: Backward | None = None
    differentiable: list[bool] = field(default_factory=list)
    linked: list[int] = field(default_factory=list)  # inputs that get a gradient
    saved_inputs: list[int] = field(default_factory=list)
    saved_outputs: list[int] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # that the graph holds besides
    saved_bytes: int = 0
    memory: float = 1.0  # shares of what was recorded, for a call with smaller inputs
    time: float = 1.0
    # Until it is known that they went with the graph:
    lasting: list[Allocation] = field(default_factory=list)
    graph: Callable[[], Graph | None] = lambda: None
    is_stale: bool = False  # the model's own tensors have been marked as unknown

    def left_something_behind(self) -> bool:
        """Whether Python holds memory from the call in some place that nobody watches."""
        if self.graph() is not None:
            return False
        self.lasting = [each for each in self.lasting if each.died is None and not each.role]
        return bool(self.lasting)

    def agrees_with(self, other: "Memo") -> bool:
        same_form = (self.outputs.views, self.saved_bytes) == (
            other.outputs.views,
            other.saved_bytes,
        )
        return same_form and self.work.calls == other.work.calls

    def repeat(self, engine: Engine, inputs: Tensors, own: Tensors) -> Any:
        self.work.skip(self.memory, self.time)
        for position in self.written:
            if position < len(inputs):
                values.forget(inputs[position])
            elif self.is_stale:
                break
            else:
                values.forget(own[position - len(inputs)])
        self.is_stale = True
        if self.backward is None:
            made = self.outputs.allocate()
        else:
            skip = Skip(
                engine,
                self.backward,
                self.outputs.allocate,
                self.differentiable,
                self.saved_outputs,
                [inputs[position] for position in self.saved_inputs],
                Saved(self.blocks, self.saved_bytes, self.memory) if self.blocks else None,
                self.memory,
                self.time,
            )
            linked = [inputs[position] for position in self.linked]
            made = gradients.apply(SkippedCall, skip, _anchor(), *linked)
        return self.outputs.build(made, _Both(inputs, own))


class _Both(Sequence[torch.Tensor]):
    """The inputs and then the model's own tensors, without the cost of joining them."""

    def __init__(self, inputs: Tensors, own: Tensors) -> None:
        self._inputs, self._own = inputs, own

    def __len__(self) -> int:
        return len(self._inputs) + len(self._own)

    def __getitem__(self, position: Any) -> Any:
        count = len(self._inputs)
        return self._inputs[position] if position < count else self._own[position - count]


def would_read_the_same(memo: Memo, inputs: Tensors, own: Tensors) -> bool:
    return memo.reads is None or memo.reads.hold(_Both(inputs, own))


class Recording:
    """Made just before a call. `inputs` and `own` are plain tensors on the virtual GPU."""

    def __init__(self, inputs: Tensors, own: Tensors) -> None:
        debts.settle()
        self._inputs, self._sources = inputs, [*inputs, *own]
        self._reads = Reads(self._sources)
        self._nodes = nodes_of(self._sources)
        self._users = [_holders(tensor) for tensor in inputs]
        self._first_node = gradients.next_node()
        self._meter = Meter()

    def run(self, call: Callable[[], Any]) -> Any:
        card.on_read = self._reads.heard
        try:
            return call()
        finally:
            card.on_read = None

    def memo(
        self,
        output: Any,
        backward_for: Callable[[Tensors], Backward],
        engine: Engine,
        as_guesses: bool = True,
    ) -> Memo:
        """`backward_for` is given the leaves that the graph reaches. Raises Unrepeatable."""
        work, survivors = self._meter.stop(), self._meter.survivors()
        pairs = enumerate(zip(self._nodes, nodes_of(self._sources), strict=True))
        written = [i for i, (before, now) in pairs if now is not before]
        self._reads.close()
        if not self._meter.is_whole or self._reads.positions.intersection(written):
            raise Unrepeatable
        if any(i < len(self._inputs) and self._inputs[i].requires_grad for i in written):
            raise Unrepeatable
        template = Template(output, self._sources, self._meter.tick)
        found, template.found = template.found, []
        if as_guesses:
            template.as_guesses()
        memo = Memo(work, template, self._reads if self._reads.results else None, written)
        returned = {id(held[1]) for tensor in found if (held := buffer_of(tensor).held)}
        survivors = [each for each in survivors if id(each) not in returned]
        casts = [cast for _, cast in autocast._casts.values()]
        cached = {id(held[1]) for cast in casts if (held := buffer_of(cast).held)}
        memo.lasting = [each for each in survivors if id(each) not in cached]
        if any(tensor.requires_grad for tensor in found):
            self._add_graph(memo, found, survivors, backward_for, engine)
        return memo

    def _add_graph(
        self,
        memo: Memo,
        found: list[torch.Tensor],
        survivors: list[Allocation],
        backward_for: Callable[[Tensors], Backward],
        engine: Engine,
    ) -> None:
        if any(tensor.requires_grad and tensor.grad_fn is None for tensor in found):
            raise Unrepeatable
        memo.saved_outputs = _saved_among(found)
        memo.saved_inputs = [i for i, t in enumerate(self._inputs) if _holders(t) > self._users[i]]
        memo.linked, leaves = gradients.reach(found, self._inputs, self._first_node)
        # A leaf that the call made goes with its graph, as PEFT's does for checkpointing.
        made = set(map(id, survivors))
        memo.backward = backward_for([leaf for leaf in leaves if _block_id(leaf) not in made])
        memo.differentiable = [tensor.requires_grad for tensor in found]
        memo.blocks = [(each.requested, each.module) for each in survivors]
        memo.saved_bytes = sum(debts.rounded(each.requested) for each in survivors)
        graph = Graph(engine, memo.backward)
        graph.follow(found, [self._inputs[position] for position in memo.linked])
        memo.graph = weakref.ref(graph)


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not torch._C._dispatch_keys(tensor).has(_PYTHON) and is_virtual(tensor)


def context() -> tuple[Any, ...] | None:
    """What decides which operators a call runs, apart from its arguments. None if not known."""
    is_traced = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True)  # as by checkpointing
    if is_traced or is_hooked or torch._C._len_torch_dispatch_stack():
        return None
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(card.kind) and torch.get_autocast_dtype(card.kind),
        torch.get_default_dtype(),
        card.thread.stream,
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        *card.clock.switches().values(),
    )


def _block_id(tensor: torch.Tensor) -> int | None:
    held = is_plain(tensor) and buffer_of(tensor).held
    return id(held[1]) if held else None


def _holders(tensor: Any) -> int:
    return tensor._use_count() + debts.users(tensor)


def _saved_among(outputs: Sequence[Any]) -> list[int]:
    """Those whose memory the graph holds, as it does the output of a last softmax."""
    bases = {id(t._base): t._base for t in outputs if t._base is not None}
    everyone = bases | {id(tensor): tensor for tensor in outputs}
    expected = Counter(id(buffer_of(tensor)) for tensor in everyone.values())
    viewed = Counter(id(t._base) for t in outputs if t._base is not None)
    return [
        position
        for position, tensor in enumerate(outputs)
        if debts.users(tensor) > expected[id(buffer_of(tensor))]
        or tensor._use_count() > 1 + viewed[id(tensor)]
    ]


@functools.cache
def _anchor() -> torch.Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)
