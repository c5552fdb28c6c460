"""Runs a program up to its first backward pass, to learn its model, inputs and optimizer."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn

from trainprobe.records.trial import Target
from trainprobe.worker.jobs.batches import map_leaves, tensors_in
from trainprobe.worker.launch.run import Outcome, run_target
from trainprobe.worker.tasks.bench.live import Arguments

# With no optimizer in sight, this many calls show that the program does not train.
_CALLS_WITHOUT_GRADIENTS = 20
_CALLS_WITH_GRADIENTS = 200


class _Seen(BaseException):
    """Unwinds the program, past its `except Exception`."""


@dataclass
class Captured:
    model: nn.Module
    arguments: Arguments  # on the CPU
    trains: bool = False
    optimizer: torch.optim.Optimizer | None = None


def capture(target: Target, device: str) -> tuple[Captured | None, Outcome]:
    """The largest model of the first step. None if the program failed, or called no module."""
    spy = _Spy()
    with spy.installed():
        outcome = run_target(target, device=device)
    if spy.best is None or (outcome.ending != "finished" and not spy.done):
        return None, outcome
    found = spy.best
    found.model = unwrapped(found.model)
    weights = {id(weight) for weight in found.model.parameters()}
    for optimizer in spy.optimizers:
        own = any(id(p) in weights for group in optimizer.param_groups for p in group["params"])
        if own and not isinstance(optimizer, torch.optim.LBFGS):  # whose steps need a closure
            found.optimizer = optimizer
    return found, Outcome(assumptions=outcome.assumptions)


class _Spy:
    def __init__(self) -> None:
        self.best: Captured | None = None
        self.optimizers: list[torch.optim.Optimizer] = []
        self.done = False
        self._rank: tuple[bool, int, bool] = (False, -1, False)
        self._calls = 0
        self._busy = False  # inside a model, or recomputing part of one

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for owner, name, spy in (
                (nn.Module, "__call__", self._called),
                (torch.autograd, "backward", self._backward),
                (torch.optim.Optimizer, "add_param_group", self._grouped),
            ):
                stack.enter_context(mock.patch.object(owner, name, _around(owner, name, spy)))
            yield

    def _called(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kw: Any) -> Any:
        if self._busy or threading.current_thread() is not threading.main_thread():
            return call(module, *args, **kw)
        if self.done:  # the program swallowed the first one
            raise _Seen
        size = sum(weight.numel() for weight in module.parameters())
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        # A training call outranks a teacher's, a summary's and a sanity check's.
        rank = (learns, size, bool(self.optimizers))
        better = size and rank > self._rank and any(True for _ in tensors_in((args, kw)))
        arguments = _on_host((args, kw)) if better else None  # before the model can change them
        with self._inside():
            output = call(module, *args, **kw)
        if arguments is not None:
            self.best, self._rank = Captured(module, arguments), rank
        self._calls += bool(size)
        enough = _CALLS_WITH_GRADIENTS if learns else _CALLS_WITHOUT_GRADIENTS
        if self._calls >= enough and not self.optimizers:
            self._stop()
        return output

    def _backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        nested = self._busy
        with self._inside():
            backward(*args, **kwargs)  # which frees the graph that the program would hold on to
        if self.best is not None and not nested:
            self.best.trains = True
            self._stop()

    def _grouped(self, add: Callable[..., Any], optimizer: Any, /, *args: Any, **kw: Any) -> None:
        add(optimizer, *args, **kw)
        self.optimizers.append(optimizer)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    def _stop(self) -> None:
        self.done = self.best is not None
        if self.done:
            raise _Seen


def _around(owner: Any, name: str, spy: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def spied(*args: Any, **kwargs: Any) -> Any:
        return spy(original, *args, **kwargs)

    return spied


def _on_host(arguments: Arguments) -> Arguments:
    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            with torch.inference_mode(False):
                return leaf.detach().to("cpu", copy=True)
        return leaf if isinstance(leaf, nn.Module) else copy.copy(leaf).to("cpu")

    return map_leaves(copied, arguments)


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the program's own compiling, replicating and autocast, which modes decide."""
    if "_original_forward" in vars(model):  # accelerate's mixed precision
        model.forward = vars(model).pop("_original_forward")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)
