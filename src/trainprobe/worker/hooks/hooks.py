"""Patches torch once, and tells listeners when the program calls a model or trains it."""

import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.gpu import modes
from trainprobe.gpu.compiler import dynamo
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.hooks.places import Places
from trainprobe.worker.nesting import first_tensor

# Given a model and a function that runs it as the program asked, returns the output.
AroundModel = Callable[[nn.Module, Callable[[], Any]], Any]

_now = time.perf_counter  # the real one
_MOVES = ("to", "cuda", "xpu", "to_empty", "half", "bfloat16", "float")


class _Thread(threading.local):
    busy = False  # trainprobe's own code is running


class Hooks:
    """An exception in a listener goes to `on_error`, so that it never passes for the program's."""

    def __init__(self, on_error: Callable[[Exception], NoReturn], threads: bool = False) -> None:
        self.places = Places()
        self.thread = _Thread()
        self.around_models: list[AroundModel] = []  # the last is the outermost
        # Given the original, runs a module, a step or a backward pass, or stands in for it.
        self.run_module: Callable[..., Any] = lambda call, module, args, kwargs: call(
            module, *args, **kwargs
        )
        self.run_step: Callable[..., Any] = lambda step, *args, **kwargs: step(*args, **kwargs)
        self.run_backward: Callable[..., Any] = lambda run, *args, **kwargs: run(*args, **kwargs)
        self.while_listening: AbstractContextManager[Any] = nullcontext()
        self.backwards = 0
        self.in_backward = 0
        self.overhead = 0.0  # seconds spent in listeners
        self._methods: dict[str, list[Callable[..., None]]] = {}
        self._on_error = on_error
        self._threads = threads  # whether models that other threads call count too
        self._is_child = False
        self._undo: list[Callable[[], Any]] = []
        self._stepping: set[int] = set()
        self._steps = 0
        self._overflowed = False
        self._unscaled: torch.Tensor | None = None

    def listen(self, *listeners: Listener) -> None:
        for listener in listeners:
            for event, default in vars(Listener).items():
                if callable(default) and getattr(type(listener), event) is not default:
                    self._methods.setdefault(event, []).append(getattr(listener, event))

    def install(self) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_child", True))
        self.replace(nn.Module, "__call__", self._call)
        self.replace(torch.autograd, "backward", self._backward)
        self.replace(torch.amp.GradScaler, "scale", self._scale)
        self.replace(torch.amp.GradScaler, "step", self._scaled_step)
        self.replace(Optimizer, "add_param_group", self._add_group)
        self._route_steps()
        for name in _MOVES:
            self.replace(nn.Module, name, self._move)
        before, after = dynamo.unwatched(self._before_step), dynamo.unwatched(self._after_step)
        self._undo.append(register_optimizer_step_pre_hook(before).remove)
        self._undo.append(register_optimizer_step_post_hook(after).remove)

    def remove(self) -> None:
        """Put torch back as it was. The exporters must not meet these patches."""
        self._methods = {}
        while self._undo:
            self._undo.pop()()

    def replace(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls through `around(original, ...)`, except our own and child processes'."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            if dynamo.watcher() is not None:  # between two graphs, where calls must be compiled
                return (original if is_of_module else unwatched)(*args, **kwargs)
            if self._is_deaf():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        is_of_module = isinstance(owner, type) and issubclass(owner, nn.Module)
        unwatched = dynamo.unwatched(lambda *args, **kwargs: replacement(*args, **kwargs))
        dynamo.leave_uncompiled(replacement)
        setattr(owner, name, replacement)
        self._undo.append(lambda: setattr(owner, name, original))

    def watch_forward(self, kind: type[nn.Module]) -> None:
        """Also notice `model.forward(x)`, which goes round `__call__`."""

        def forward(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.places.calls.names:
                return original(module, *args, **kwargs)
            return self._call(original, module, *args, **kwargs)

        self.replace(kind, "forward", forward)

    def is_inside_step(self) -> bool:
        """Whether a model or a backward pass is running."""
        return bool(self.places.calls.names or self.in_backward)

    def emit(self, event: str, *details: Any) -> None:
        if not (methods := self._methods.get(event)):
            return
        began, self.thread.busy = _now(), True
        had_gradients = torch.is_grad_enabled()
        modes.set_grad_enabled(False)
        try:
            with self.while_listening:
                for method in methods:
                    method(*details)
        except Exception as error:
            self._on_error(error)
        finally:
            modes.set_grad_enabled(had_gradients)
            self.thread.busy = False
            self.overhead += _now() - began

    def quietly(self, function: Callable[..., Any], *details: Any) -> Any:
        """Run code of ours as a listener's is run, and give its result."""
        if self._is_deaf():
            return None
        began, self.thread.busy = _now(), True
        try:
            return function(*details)
        except Exception as error:
            self._on_error(error)
        finally:
            self.thread.busy = False
            self.overhead += _now() - began

    def _route_steps(self) -> None:
        """torch wraps each class's `step` in its hooks. Ours goes inside them."""
        with_hooks, optimizer = Optimizer.profile_hook_step, cast(Any, Optimizer)

        def wrap(step: Callable[..., Any]) -> Callable[..., Any]:
            return with_hooks(functools.wraps(step)(lambda *a, **k: self.run_step(step, *a, **k)))

        optimizer.profile_hook_step = staticmethod(wrap)
        self._undo.append(lambda: setattr(optimizer, "profile_hook_step", staticmethod(with_hooks)))

    def _is_deaf(self) -> bool:
        """The tracer would record what listeners ask of tensors."""
        return self.thread.busy or self._is_child or modes.is_tracing()

    def _call(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._threads and threading.current_thread() is not threading.main_thread():
            return call(module, *args, **kwargs)
        if self.is_inside_step():
            return self._run(call, module, args, kwargs)
        run: Callable[[], Any] = functools.partial(self._run_model, call, module, args, kwargs)
        for around in self.around_models:
            run = functools.partial(around, module, run)
        return run()

    def _run_model(self, call: Any, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self.places.learn(model)
        self.emit("called", model, args, kwargs, torch.is_grad_enabled())
        output = self._run(call, model, args, kwargs)
        self.emit("finished", model)
        return output

    def _run(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        names = self.places.calls.names
        names.append(self.places.name_of(module))
        try:
            output = self.run_module(call, module, args, kwargs)
            if torch.is_grad_enabled() and not self.in_backward:
                self.emit("returned", module, output)
        finally:
            names.pop()
        return output

    def _move(self, move: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return move(model, *args, **kwargs)
        finally:
            self.emit("moved", model)

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:  # reentrant checkpointing
            return backward(tensors, *args, **kwargs)
        unscaled, self._unscaled = self._unscaled, None
        self.emit("backward_began", first_tensor(tensors if unscaled is None else unscaled))
        del unscaled  # or it would count towards the peak
        ending = "backward_failed"
        self.in_backward += 1
        try:
            self.run_backward(backward, tensors, *args, **kwargs)
            self.backwards += 1
            ending = "backward_ended"
        finally:
            self.in_backward -= 1
            self.emit(ending)

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        self._unscaled = first_tensor(outputs)
        return scale(scaler, outputs)

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, *args: Any, **rest: Any) -> Any:
        before = self._steps
        result = step(scaler, optimizer, *args, **rest)
        if scaler.is_enabled() and self._steps == before:
            self.emit("skipped", optimizer, scaler.get_scale())
        return result

    def _add_group(self, add: Any, optimizer: Optimizer, param_group: Any) -> None:
        add(optimizer, param_group)
        self.emit("grouped", optimizer)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._is_deaf():
            return None
        self.emit("step_began", optimizer)
        self._overflowed = bool(getattr(optimizer, "found_inf", None))
        if self._overflowed:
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
        if self._is_deaf():
            return
        if id(optimizer) in self._stepping:
            self._stepping.remove(id(optimizer))
            self.emit("stepped", optimizer)
        self.emit("step_ended", optimizer, self._overflowed)
