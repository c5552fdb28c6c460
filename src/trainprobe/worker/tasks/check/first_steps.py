"""Shows listeners every torch function that the first steps call on tensors with gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener

# Given a function, its arguments and its keywords. It may return a function to give the result to.
Observer = Callable[[Any, Any, Any], Callable[[Any], None] | None]

_PASSES = 6  # enough for each loss of a GAN to have had its turn


class FirstSteps(Listener, TorchFunctionMode):
    def __init__(self, hooks: Hooks, *observers: Observer) -> None:
        super().__init__()
        self._hooks, self._observers = hooks, observers
        self._is_on = self._is_over = self._is_inside = False

    def grouped(self, optimizer: Optimizer) -> None:
        self._begin()

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if with_gradients:
            self._begin()
        if self._hooks.backwards >= _PASSES:
            self.end()

    def end(self) -> None:
        self._is_over = True
        if self._is_on and not self._is_inside:  # torch takes a mode off while it runs
            self._is_on = False
            self.__exit__(None, None, None)

    def _begin(self) -> None:
        if not (self._is_on or self._is_over):
            self._is_on = True
            self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, hooks = kwargs or {}, self._hooks
        if self._is_over or not torch.is_grad_enabled() or hooks.in_backward:
            return func(*args, **kwargs)
        self._is_inside = True
        try:
            waiting = [hooks.quietly(observer, func, args, kwargs) for observer in self._observers]
            result = func(*args, **kwargs)
            for then in filter(None, waiting):
                hooks.quietly(then, result)
            return result
        finally:
            self._is_inside = False
