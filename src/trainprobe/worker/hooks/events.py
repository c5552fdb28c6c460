"""Tells listeners when the program calls a model, runs backward or steps an optimizer."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.worker.observe.places import Places
from trainprobe.worker.tasks.check.values import tensors


class Listener:
    """Its methods run without gradients, and what they do raises no further events."""

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        """A module is about to run, and no other module is calling it."""

    def returned(self, module: nn.Module, output: Any) -> None:
        """Any module has run with gradients."""

    def backward_began(self, loss: torch.Tensor | None) -> None:
        """`loss` is as it was before any GradScaler."""

    def backward_ended(self) -> None:
        pass

    def stepping(self, optimizer: Optimizer) -> None:
        """The gradients are final, and the weights have not moved yet."""

    def stepped(self, optimizer: Optimizer) -> None:
        pass

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        """A GradScaler found an overflow and left the step out."""


class Events:
    def __init__(self, on_error: Callable[[BaseException], NoReturn]) -> None:
        self.listeners: list[Listener] = []
        self.places = Places()
        self.backwards = 0
        self.in_backward = 0
        self.busy = False  # a listener is running
        self.overhead = 0.0  # seconds spent in listeners
        self._on_error = on_error
        self._pid = os.getpid()
        self._undo: list[Callable[[], Any]] = []
        self._stepping: set[int] = set()
        self._steps = 0
        self._unscaled: torch.Tensor | None = None

    def install(self) -> None:
        self.replace(nn.Module, "__call__", self._call)
        self.replace(torch.autograd, "backward", self._backward)
        self.replace(torch.amp.GradScaler, "scale", self._scale)
        self.replace(torch.amp.GradScaler, "step", self._scaled_step)
        self._undo.append(register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.append(register_optimizer_step_post_hook(self._after_step).remove)

    def remove(self) -> None:
        """Put torch back as it was. The exporters must not meet these patches."""
        self.listeners = []
        while self._undo:
            self._undo.pop()()

    def replace(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls through `around(original, ...)`, except our own and child processes'."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if self.busy or os.getpid() != self._pid:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        setattr(owner, name, replacement)
        self._undo.append(lambda: setattr(owner, name, original))

    def watch_forward(self, kind: type[nn.Module]) -> None:
        """Also notice `model.forward(x)`, which goes round `__call__`."""

        def forward(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.places.calls.names:
                return original(module, *args, **kwargs)
            return self._call(original, module, *args, **kwargs)

        self.replace(kind, "forward", forward)

    def emit(self, event: str, *details: Any) -> None:
        began, self.busy = time.perf_counter(), True
        try:
            with torch.no_grad():
                for listener in self.listeners:
                    getattr(listener, event)(*details)
        except Exception as error:  # it must not pass for the program's own
            self._on_error(error)
        finally:
            self.busy = False
            self.overhead += time.perf_counter() - began

    def _call(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward or threading.current_thread() is not threading.main_thread():
            return call(module, *args, **kwargs)
        names = self.places.calls.names
        if not names:
            self.places.learn(module)
            self.emit("called", module, args, kwargs, torch.is_grad_enabled())
        names.append(self.places.name_of(module))
        try:
            output = call(module, *args, **kwargs)
            if torch.is_grad_enabled():
                self.emit("returned", module, output)
        finally:
            names.pop()
        return output

    def _backward(self, backward: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:  # reentrant checkpointing
            return backward(outputs, *args, **kwargs)
        loss, self._unscaled = self._unscaled, None
        self.emit("backward_began", _first(outputs) if loss is None else loss)
        self.in_backward += 1
        try:
            backward(outputs, *args, **kwargs)
        finally:
            self.in_backward -= 1
        self.backwards += 1
        self.emit("backward_ended")

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        self._unscaled = _first(outputs)
        return scale(scaler, outputs)

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, *args: Any, **rest: Any) -> Any:
        before = self._steps
        result = step(scaler, optimizer, *args, **rest)
        if scaler.is_enabled() and self._steps == before:
            self.emit("skipped", optimizer, scaler.get_scale())
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        overflow = getattr(optimizer, "found_inf", None)  # fused optimizers skip by themselves
        if self.busy or os.getpid() != self._pid or (overflow is not None and bool(overflow)):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._ready(optimizer)
            return None

        def closure_then_ready() -> Any:
            loss = closure()
            self._ready(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_ready}
        return (args[0], closure_then_ready, *args[2:]), kwargs

    def _ready(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._stepping:  # subclasses and L-BFGS come here repeatedly
            self._stepping.add(id(optimizer))
            self._steps += 1
            self.emit("stepping", optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) in self._stepping:
            self._stepping.remove(id(optimizer))
            self.emit("stepped", optimizer)


def _first(outputs: Any) -> torch.Tensor | None:
    return next(iter(tensors(outputs).values()), None)
