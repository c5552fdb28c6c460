"""The program's models and optimizers, and what their tensors are for."""

import weakref
from collections.abc import Iterator
from itertools import chain

import torch
from torch import nn

from trainprobe.worker.devices.base import Device, local_part

UPDATES = 3


class Models:
    """Holds everything weakly: what the program deletes must be freed."""

    def __init__(self, device: Device) -> None:
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, int]
        self.optimizers = weakref.WeakKeyDictionary()  # with the updates that each has made
        self._device = device
        self._first: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def add_model(self, model: nn.Module) -> bool:
        """Whether it is new."""
        if id(model) in self._models:
            return False
        self._models[id(model)] = model
        return True

    def first_weight(self, model: nn.Module) -> torch.Tensor | None:
        """Asked at every call, where walking the model would be slow."""
        owner = self._first.get(id(model)) if id(model) in self._models else None
        if owner is None:
            owner = next((part for part in model.modules() if _own_weight(part) is not None), model)
            self._first[id(model)] = owner
        return _own_weight(owner)

    def are_warm(self) -> bool:
        """Optimizer state first meets activations in the second update."""
        return all(count >= UPDATES for count in self.optimizers.values())

    def parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = [w for each in self._models.values() for w in each.parameters()]
        for optimizer in self.optimizers:
            found += weights_of(optimizer)
        return list({id(weight): weight for weight in found}.values())

    def count(self) -> int:
        return sum(
            weight.numel() for weight in self.parameters() if not nn.parameter.is_lazy(weight)
        )

    def tag_model(self, model: nn.Module) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        self._device.tag([t for t in tensors if not nn.parameter.is_lazy(t)], "weights")

    def tag_gradients(self) -> None:
        weights = [weight for weight in self.parameters() if not nn.parameter.is_lazy(weight)]
        self._device.tag(weights, "weights")
        self._device.tag([w.grad for w in weights if w.is_leaf and w.grad is not None], "gradients")

    def tag_state(self) -> None:
        self._device.tag(self._state(), "optimizer_state")

    def is_on_device(self, tensor: torch.Tensor | None) -> bool:
        if mesh := getattr(tensor, "device_mesh", None):  # FSDP may keep its shards on the CPU
            return mesh.device_type == self._device.kind
        return tensor is not None and local_part(tensor).device.type == self._device.kind

    def _state(self) -> Iterator[torch.Tensor]:
        for optimizer in self.optimizers:
            for state in list(optimizer.state.values()):
                values = state.values() if isinstance(state, dict) else [state]
                yield from (value for value in values if isinstance(value, torch.Tensor))


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [*chain.from_iterable([group["params"] for group in groups])]


def _own_weight(module: nn.Module) -> torch.Tensor | None:
    return next((weight for weight in module._parameters.values() if weight is not None), None)
