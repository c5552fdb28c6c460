"""Skips a backward pass whose graph has been seen: a loss on top of calls that were skipped.

The engine still runs, so that it frees what the graph saved and refuses what it would refuse. It
is given an undefined gradient, from which none of torch's nodes computes anything.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from trainprobe.gpu.device import engine as autograd
from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay.gradients import Engine, Skip, apply
from trainprobe.gpu.replay.work import Meter, Work

_NODES = 256
_KEPT = 256
_HOOKED = "trainprobe hooked"
_ONE = torch.ones((), device="cpu")


class Passes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._works: dict[object, Work] = {}
        self._skips = 0  # the ledger's, at the last pass

    def run(self, backward: Callable[..., None], loss: Any, *args: Any, **kwargs: Any) -> None:
        """Takes the place of `torch.autograd.backward`."""
        ledger = card.ledger
        is_replayed = ledger.skips != self._skips and not self._engine.graphs
        keeps = _keeps_graph(loss, *args, **kwargs) if is_replayed else None
        form = None if keeps is None else _form(loss)
        try:
            if form is None:
                backward(loss, *args, **kwargs)
            elif work := self._works.get((form, keeps)):
                self._skip(work, loss, bool(keeps))
            else:
                meter = Meter()
                backward(loss, *args, **kwargs)
                if len(self._works) > _KEPT:
                    self._works.clear()
                self._works[form, keeps] = meter.stop()
        finally:
            self._skips = ledger.skips

    def _skip(self, work: Work, loss: torch.Tensor, keeps: bool) -> None:
        card.ledger.claim(work.rise)
        card.sequence += work.calls
        self._engine.is_dry = True
        try:
            autograd.run_backward((apply(_Undefined, loss),), (_ONE,), keeps, False, (), True, True)
        finally:
            self._engine.is_dry = False


def hooking(hook: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods by which a program asks to see a tensor's gradient."""
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata[_HOOKED] = True
    return hook(tensor, *args, **kwargs)


class _Undefined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return _ONE.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def _keeps_graph(
    loss: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> bool | None:
    """None unless it is a plain `loss.backward()`."""
    is_plain = grad_tensors is grad_variables is inputs is None and not create_graph
    is_loss = type(loss) is torch.Tensor and loss.numel() == 1 and loss.grad_fn is not None
    return bool(retain_graph) if is_plain and is_loss and torch.is_grad_enabled() else None


def _form(loss: torch.Tensor) -> tuple[Any, ...] | None:
    """All that decides the pass's operators. None if anyone needs one of its gradients."""
    nodes: list[Any] = [loss.grad_fn]
    numbers = {nodes[0]: 0}
    form: list[Any] = [card.thread.stream, loss.output_nr]
    for node in nodes:
        edges = node.next_functions
        if isinstance(node, BackwardCFunction):
            skip = getattr(node, "skip", None)
            if not isinstance(skip, Skip) or (known := skip.form()) is None:
                return None
            form.append(known)
            edges = edges[1:]  # the first leads to the anchor
        elif not edges:  # a leaf
            return None
        if _HOOKED in node.metadata or len(nodes) > _NODES:
            return None
        form.append(type(node))
        for each in node._input_metadata:
            form += *each.shape, each.dtype
        for following, position in edges:
            if following is not None and following not in numbers:
                numbers[following] = len(nodes)
                nodes.append(following)
            form += numbers.get(following), position
    return tuple(form)
