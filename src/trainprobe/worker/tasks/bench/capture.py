"""Runs a program up to its first backward pass, to learn its model, inputs and optimizer."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainprobe.records.trial import Target
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.jobs.batches import is_movable
from trainprobe.worker.launch.run import Outcome, run_target
from trainprobe.worker.nesting import first_tensor, mapped
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.bench.live import Arguments
from trainprobe.worker.tasks.check import census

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


def capture(target: Target, device: str, channel: Channel) -> tuple[Captured | None, Outcome]:
    """The largest model of the first step. None if the program failed, or called no module."""
    spy, hooks = _Spy(), Hooks(channel.fail)
    hooks.listen(spy)
    hooks.install()
    with torch.compiler.set_stance("force_eager"):
        outcome = run_target(target, device=device)
    hooks.remove()
    if spy.best is None or (outcome.ending != "finished" and not spy.done):
        return None, outcome
    found = spy.best
    found.model = unwrapped(found.model)
    weights = {id(weight) for weight in found.model.parameters()}
    for optimizer in spy.optimizers:
        own = any(id(weight) in weights for weight in weights_of(optimizer))
        if own and not isinstance(optimizer, torch.optim.LBFGS):  # whose steps need a closure
            found.optimizer = optimizer
    return found, Outcome(assumptions=outcome.assumptions)


class _Spy(Listener):
    def __init__(self) -> None:
        self.best: Captured | None = None
        self.optimizers: list[torch.optim.Optimizer] = []
        self.done = False
        self._rank: tuple[bool, int, bool] = (False, -1, False)
        self._calls = 0
        self._running: tuple[tuple[bool, int, bool], Arguments | None] = (self._rank, None)

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if self.done:  # the program swallowed the first one
            raise _Seen
        size = sum(weight.numel() for weight in model.parameters())
        learns = with_gradients and any(p.requires_grad for p in model.parameters())
        # A training call outranks a teacher's, a summary's and a sanity check's.
        rank = (learns, size, bool(self.optimizers))
        better = size and rank > self._rank and first_tensor((args, kwargs)) is not None
        # Copied now, before the model can change them.
        self._running = rank, _on_host((args, kwargs)) if better else None

    def finished(self, model: nn.Module) -> None:
        rank, arguments = self._running
        if arguments is not None:
            self.best, self._rank = Captured(model, arguments), rank
        learns, size, _ = rank
        self._calls += bool(size)
        enough = _CALLS_WITH_GRADIENTS if learns else _CALLS_WITHOUT_GRADIENTS
        if self._calls >= enough and not self.optimizers:
            self._stop()

    def backward_ended(self) -> None:
        """Only now, because backward frees the graph that the program would hold on to."""
        if self.best is not None:
            self.best.trains = True
            self._stop()

    def grouped(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)

    def _stop(self) -> None:
        self.done = self.best is not None
        if self.done:
            raise _Seen


def _on_host(arguments: Arguments) -> Arguments:
    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            with torch.inference_mode(False):
                return leaf.detach().to("cpu", copy=True)
        return leaf if isinstance(leaf, nn.Module) else copy.copy(leaf).to("cpu")

    return mapped(copied, arguments, is_movable)


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the program's own compiling, replicating and autocast, which modes decide."""
    model = census.unwrapped(model)
    if "_original_forward" in vars(model):  # accelerate's mixed precision
        model.forward = vars(model).pop("_original_forward")
    return model
