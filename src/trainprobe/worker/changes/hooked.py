"""Changes to a program that are made from outside, to see what they would do to its memory."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainprobe.errors import UsageError
from trainprobe.worker.changes.sharding import shard_models
from trainprobe.worker.hooks.hooks import AroundModel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.jobs.checkpointing import enable_checkpointing
from trainprobe.worker.observe.watcher import Watcher


def apply(changes: Iterable[str], watcher: Watcher) -> None:
    """Each change is a name from CHANGES and its arguments, as in "autocast bfloat16"."""
    for change in dict.fromkeys(changes):
        name, *arguments = change.split()
        CHANGES[name](watcher, *arguments)


def _accumulate(watcher: Watcher) -> None:
    """Every other step meets the gradients of the step before, however the program clears them.

    Skipping updates instead would leave a short program without optimizer state.
    """
    kept: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    class Accumulating(Listener):
        def step_ended(self, optimizer: torch.optim.Optimizer, overflowed: bool) -> None:
            is_odd = watcher.models.optimizers.get(optimizer, 0) % 2
            if is_odd and not watcher.hooks.is_inside_step():
                weights = (w for group in optimizer.param_groups for w in group["params"])
                kept.update((id(w), (w, w.grad)) for w in weights if w.grad is not None)

        def backward_began(self, loss: torch.Tensor | None) -> None:
            while kept:
                weight, gradient = kept.popitem()[1]
                if weight.grad is None:
                    weight.grad = gradient.zero_()

    watcher.hooks.listen(Accumulating())


def _autocast(watcher: Watcher, dtype: str) -> None:
    """From a model's call until backward, so that the loss is inside it too."""
    region = functools.partial(torch.autocast, watcher.device.kind, getattr(torch, dtype))
    until_backward = ExitStack()
    is_open = False

    def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
        nonlocal is_open
        if _is_training(model) and not is_open:
            until_backward.enter_context(region())
            is_open = True
        with region():
            output = forward()
        narrow = isinstance(output, torch.Tensor) and output.dtype == getattr(torch, dtype)
        return output.float() if narrow and not is_open else output  # NumPy has no bfloat16

    class Closing(Listener):
        def backward_began(self, loss: torch.Tensor | None) -> None:
            nonlocal is_open
            is_open = False
            until_backward.close()

    _around_models(watcher, call)
    watcher.hooks.listen(Closing())


def _checkpointing(watcher: Watcher) -> None:
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
        if _is_training(model) and model not in seen:
            seen.update(model.modules())
            if how := _checkpoint(model):
                watcher.activity.changed["checkpointing"] = how
        return forward()

    _around_models(watcher, call)


def _checkpoint(model: nn.Module) -> str:
    """Switch checkpointing on, and say how to do the same by hand."""
    before = {module: vars(module).get("forward") for module in model.modules()}
    try:
        enable_checkpointing(model)
    except UsageError:
        return ""
    wrapped = [type(m).__name__ for m, old in before.items() if vars(m).get("forward") is not old]
    if wrapped:
        blocks = " and ".join(dict.fromkeys(wrapped))
        return f"Call each {blocks} through torch.utils.checkpoint.checkpoint(use_reentrant=False)."
    switches = (
        "gradient_checkpointing_enable",
        "activation_checkpointing_enable",
        "set_grad_checkpointing",
    )
    found = (
        f"{name}() on the {type(m).__name__}"
        for m in before
        for name in switches
        if hasattr(m, name)
    )
    return f"Call {next(found)}."


def _optimizer(watcher: Watcher, implementation: str) -> None:
    wanted = {"foreach": False, "fused": implementation == "fused"}

    def patch(kind: Any) -> None:
        build, accepted = kind.__init__, inspect.signature(kind.__init__).parameters
        if wanted["fused"] and "fused" not in accepted:
            return

        @functools.wraps(build)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            watcher.activity.changed["optimizer"] = type(optimizer).__name__
            build(optimizer, *args, **kwargs | {k: v for k, v in wanted.items() if k in accepted})

        kind.__init__ = __init__

    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and "foreach" in inspect.signature(kind).parameters:
            patch(kind)


def _loader(watcher: Watcher, old: str, new: str) -> None:
    build = DataLoader.__init__

    @functools.wraps(build)
    def __init__(loader: Any, dataset: Any, batch_size: Any = 1, *args: Any, **kwargs: Any) -> None:
        build(loader, dataset, int(new) if batch_size == int(old) else batch_size, *args, **kwargs)

    DataLoader.__init__ = __init__  # type: ignore[method-assign, assignment]


def _is_training(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()


def _around_models(watcher: Watcher, around: AroundModel) -> None:
    """Route each call of a model that has weights on the device."""

    def route(model: nn.Module, forward: Callable[[], Any]) -> Any:
        on_device = watcher.models.is_on_device(next(model.parameters(), None))
        return around(model, forward) if on_device else forward()

    watcher.hooks.around_models.append(route)


CHANGES: dict[str, Callable[..., None]] = {
    "accumulate": _accumulate,
    "autocast": _autocast,
    "checkpointing": _checkpointing,
    "optimizer": _optimizer,
    "loader": _loader,
    "sharding": shard_models,
}
