"""Records how the program computes its first loss, so that it can be computed again.

A model's call is one entry, and so is each torch function between the models and the loss.
Whatever has no gradient, such as the batch, the labels and the noise, is kept as it was.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import mapped, tensors_in
from trainprobe.worker.tasks.check.values import autocast_dtype

_MOST_ENTRIES = 20_000
_MOST_BYTES = 512 << 20


class _Slot(NamedTuple):
    """A tensor that an earlier entry gave."""

    entry: int
    position: int


@dataclass
class _Entry:
    function: Any
    arguments: Any
    needs: set[int] | None  # entries; None if it takes a tensor of unknown origin
    autocast: torch.dtype | None


class Tape(Listener):
    def __init__(self, hooks: Hooks, kind: str) -> None:
        self.optimizers: list[Optimizer] = []  # that stepped on this loss
        self._hooks, self._kind = hooks, kind
        self._entries: dict[int, _Entry] = {}
        self._slots = WeakIdKeyDictionary()
        self._bytes = 0
        self._is_recording = self._is_waiting = True
        self._model: Callable[[Any], None] | None = None
        self._loss: _Slot | None = None

    @property
    def is_whole(self) -> bool:
        return self._loss is not None

    @property
    def is_fp16(self) -> bool:
        return any(entry.autocast == torch.float16 for entry in self._entries.values())

    def observe(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if not self._is_recording or self._hooks.is_inside_step() or func is torch.Tensor.backward:
            return None
        if not any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            return None
        return self._record(func, args, kwargs)

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        wanted = with_gradients and self._is_recording
        self._model = self._record(model, args, kwargs) if wanted else None

    def returned(self, module: nn.Module, output: Any) -> None:
        if self._model is not None and len(self._hooks.places.calls.names) == 1:
            self._model(output)
            self._model = None

    def backward_began(self, loss: torch.Tensor | None) -> None:
        self._is_waiting &= not self.optimizers
        if not self._is_recording:
            return
        self._is_recording = False
        slot = self._slots.get(loss) if loss is not None and loss.numel() == 1 else None
        wanted, kept = {slot.entry} if slot else set(), {}
        for number, entry in reversed(self._entries.items()):
            if number in wanted:
                kept[number], wanted = entry, wanted | (entry.needs or set())
        is_whole = all(entry.needs is not None for entry in kept.values())
        self._entries = dict(reversed(kept.items())) if is_whole else {}
        self._loss = slot if is_whole else None

    def stepping(self, optimizer: Optimizer) -> None:
        if self._is_waiting and not self._is_recording and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def loss(self) -> torch.Tensor:
        """With the weights as they are now."""
        assert self._loss is not None
        results: dict[int, list[torch.Tensor]] = {}
        torch.clear_autocast_cache()  # it holds the weights from before the last step

        def fill(value: Any) -> Any:
            if isinstance(value, _Slot):
                return results[value.entry][value.position]
            return value if value.requires_grad else value.clone()  # it may be written to

        for number, entry in self._entries.items():
            args, kwargs = mapped(fill, entry.arguments, _is_place)
            with torch.autocast(self._kind, entry.autocast, enabled=entry.autocast is not None):
                results[number] = _given(entry.function, args, entry.function(*args, **kwargs))
        return results[self._loss.entry][self._loss.position]

    def _record(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        needs: set[int] = set()
        unknown = []

        def place(tensor: torch.Tensor) -> Any:
            if not tensor.requires_grad:
                self._bytes += tensor.numel() * tensor.element_size()
                return tensor.clone()
            if (slot := self._slots.get(tensor)) is not None:
                needs.add(slot.entry)
                return slot
            if not tensor.is_leaf:
                unknown.append(True)
                return None
            return tensor

        if self._bytes > _MOST_BYTES or len(self._entries) > _MOST_ENTRIES:
            self._is_recording, self._entries = False, {}
            return None
        try:
            arguments = mapped(place, (args, kwargs))
        except Exception:  # a container that cannot be built again
            return None
        autocast = autocast_dtype(self._kind)

        def note(result: Any) -> None:
            number = len(self._entries)
            for position, tensor in enumerate(_given(function, args, result)):
                if not tensor.is_leaf:
                    self._slots[tensor] = _Slot(number, position)
                    entry = _Entry(function, arguments, None if unknown else needs, autocast)
                    self._entries[number] = entry

        return note


def _given(function: Any, args: Any, result: Any) -> list[torch.Tensor]:
    is_assignment = getattr(function, "__name__", "") == "__setitem__"
    return list(tensors_in(args[0] if is_assignment else result))


def _is_place(value: Any) -> bool:
    return isinstance(value, _Slot | torch.Tensor)
