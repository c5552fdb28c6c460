"""Whether the program is in an ordinary training step, or at something that comes only later."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import first_tensor


class Stage(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.has_loader = self.has_model = False
        self.is_unusual = False  # since the last update: an evaluation, a save or a short batch
        self._hooks = hooks
        self._usual: dict[tuple[int, bool], int] = {}  # the batch size of each model's first calls
        hooks.replace(torch, "save", self._save)
        hooks.replace(DataLoader, "__iter__", self._iterate)

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        self.has_model = True
        first = first_tensor((args, kwargs))
        size = first.size(0) if first is not None and first.dim() else 0
        key = id(model), with_gradients and model.training
        if not self._hooks.backwards and (key[1] or key not in self._usual):
            self._usual[key] = size
        is_evaluation = not key[1] and (id(model), True) in self._usual
        self.is_unusual |= is_evaluation or size < self._usual.get(key, 0)

    def stepped(self, optimizer: Optimizer) -> None:
        self.is_unusual = False

    def _save(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        before, self.is_unusual = self.is_unusual, True
        result = save(*args, **kwargs)
        self.is_unusual = before
        return result

    def _iterate(self, iterate: Any, loader: DataLoader[Any]) -> Any:
        self.has_loader = True
        return iterate(loader)
