"""What replay knows about one module: its tensors, its state and its recordings."""

from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from trainprobe.gpu.replay.gradients import Backward, Weights
from trainprobe.gpu.replay.memo import Tensors, is_plain
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.worker.pace.replay.surroundings import Surroundings, is_users
from trainprobe.worker.pace.replay.table import Table

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
_LOOK = 32  # calls, from one count of its hooks and parts to the next
_is_trained = attrgetter("requires_grad")


class Known:
    """It lives in the module's own dictionary, so that it goes exactly when the module does."""

    def __init__(self, module: nn.Module, warm_up: int) -> None:
        self.owner = id(module)  # a shallow copy of the module shares its dictionary's values
        self.warm_up = warm_up  # calls to let go by
        self.strikes = 0  # recordings in a row that could not be used
        self.misses = 0  # and that were of something new
        self.is_small = False  # skipping it would cost as much as running it
        self.attributes = 0  # a hash of those that have been set on its parts
        self.study: Study | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and checkpoints of the module get something empty that `torch.load` allows."""
        return OrderedDict, ()


class Study:
    """Holds while the module keeps its parts."""

    def __init__(self, module: nn.Module, is_distributed: bool) -> None:
        parts = list(module.modules())
        self.table = Table()
        self.weights = list(module.parameters())
        self.own = [tensor for tensor in (*self.weights, *module.buffers()) if is_plain(tensor)]
        self.placement = placement(self.weights)
        self.surroundings = Surroundings(parts, _entries(parts))
        self.has_backward_hooks = any(is_users(hook) for hook in _hooks(parts, _HOOKS[2:]))
        self._is_distributed = is_distributed
        self._registers = [
            vars(part).get(name, ()) for part in parts for name in ("_modules", *_HOOKS)
        ]
        self._registers += [
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        ]
        self._count = sum(map(len, self._registers))
        self._next_hook, self._calls = RemovableHandle.next_id, 0
        self._flags: list[list[Any]] = []
        self._reached: dict[frozenset[int], Weights] = {}

    @property
    def is_current(self) -> bool:
        """False once a hook or a part has come or gone."""
        self._calls += 1
        if RemovableHandle.next_id == self._next_hook and self._calls % _LOOK:
            return True
        self._next_hook = RemovableHandle.next_id
        return sum(map(len, self._registers)) == self._count

    def flags(self) -> int:
        """A number for the way that its weights are frozen and typed now."""
        ends = self.weights[:1] + self.weights[-1:]
        now = [*map(_is_trained, self.weights), *[weight.dtype for weight in ends]]
        for number in range(len(self._flags) - 1, -1, -1):
            if self._flags[number] == now:
                return number
        self._flags.append(now)
        return len(self._flags) - 1

    def backward_for(self, leaves: Tensors, before: Backward | None) -> Backward:
        reached = frozenset(map(id, leaves))
        tensors = [weight for weight in self.weights if id(weight) in reached]
        if len(tensors) < len(reached):
            if not self._is_distributed:  # it trains something that is not its own
                raise Unrepeatable
            tensors = [
                w for w in self.weights if w.requires_grad
            ]  # it gathers them under other names
        key = frozenset([*map(id, tensors), -self.flags()])
        weights = self._reached.setdefault(key, Weights(tensors))
        return before if before is not None and before.weights is weights else Backward(weights)


def placement(weights: list[nn.Parameter]) -> list[Any]:
    dense = (w for w in weights if w.layout == torch.strided and not nn.parameter.is_lazy(w))
    return [(weight.is_cpu, weight.dtype, weight.stride()) for weight in dense]


def _entries(parts: list[nn.Module]) -> Iterator[Any]:
    for part in parts:
        yield vars(part).get("forward")
    for kind in {base for part in parts for base in type(part).__mro__}:
        yield vars(kind).get("forward")
    yield from _hooks(parts, _HOOKS[:2])
    yield from nn.modules.module._global_forward_hooks.values()
    yield from nn.modules.module._global_forward_pre_hooks.values()


def _hooks(parts: list[nn.Module], kinds: tuple[str, ...]) -> Iterator[Any]:
    for part in parts:
        for kind in kinds:
            yield from vars(part).get(kind, {}).values()
