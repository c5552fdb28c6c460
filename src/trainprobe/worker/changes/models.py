"""What the changes that act on a model's call share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainprobe.worker.hooks.hooks import AroundModel
from trainprobe.worker.observe.watcher import Watcher


def is_training(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()


def around_models(watcher: Watcher, around: AroundModel) -> None:
    """Route each call of a model that has weights on the device."""

    def route(model: nn.Module, forward: Callable[[], Any]) -> Any:
        on_device = watcher.models.is_on_device(next(model.parameters(), None))
        return around(model, forward) if on_device else forward()

    watcher.hooks.around_models.append(route)
