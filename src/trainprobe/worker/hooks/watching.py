"""Tells the watcher when torch calls a model, runs backward, steps an optimizer or saves."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.when_imported import when_imported
from trainprobe.worker.observe.watcher import Watcher


def install(watcher: Watcher) -> None:
    _watch_modules(watcher)
    _watch_optimizers(watcher)
    _surround(torch.autograd, "backward", watcher.backward)
    _surround(torch, "save", watcher.saving)
    when_imported(
        "safetensors.torch", lambda module: _surround(module, "save_file", watcher.saving)
    )


def _surround(owner: Any, name: str, context: Callable[..., Any]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context(*args[:1]):
            return function(*args, **kwargs)

    setattr(owner, name, surrounded)


def _watch_modules(watcher: Watcher) -> None:
    call, places, pacer = nn.Module.__call__, watcher.places, watcher.pacer

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        names = places.calls.names
        if not names:
            watcher.model_called(module, (args, kwargs))
        pacer.calls += 1
        names.append(places.name_of(module))
        try:
            output = call(module, *args, **kwargs)
        finally:
            names.pop()
        if not names:
            watcher.model_returned(module)
        return output

    nn.Module.__call__ = __call__  # type: ignore[method-assign]
    for name in ("to", "cuda", "xpu", "to_empty", "half", "bfloat16", "float"):
        _surround(nn.Module, name, watcher.moving)
    nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: watcher.device.tag([parameter], "weights")
    )


def _watch_optimizers(watcher: Watcher) -> None:
    add_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_group)
    def add_param_group(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add_group(optimizer, param_group)
        watcher.optimizer_built(optimizer)

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(lambda optimizer, *_: watcher.step_began(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: watcher.step_ended(optimizer))
    _surround(torch.amp.GradScaler, "step", watcher.scaled_step)
