"""Several cards in one process.

To torch's C++ they are one device. A tensor is on the card whose ledger holds its memory, and an
operator allocates on the card of its inputs, so that backward passes go there too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import storage_of

_MISMATCH = (
    "Expected all tensors to be on the same device, but found at least two devices, "
    "cuda:{} and cuda:{}!"
)
_ACROSS = ("aten::copy_", "aten::set_", "aten::_foreach_copy_")
_lock = threading.RLock()  # card.ledger is shared, and libraries load weights in threads


class _Choice(threading.local):
    index: int | None = None  # the card that was named for the present call


_choice = _Choice()


def install() -> None:
    """For good, in this thread and its backward passes."""
    _Routing().__enter__()
    native: Any = torch._C
    native._group_tensors_by_device_and_dtype = _by_card(native._group_tensors_by_device_and_dtype)
    torch.serialization.register_package(-1, _tag, _choose_for_loading)


def _tag(storage: Any) -> str | None:
    buffer = getattr(storage, "buffer", None)
    return None if buffer is None else f"cuda:{buffer.ledger.index}"


def _choose_for_loading(storage: Any, location: str) -> None:
    """The next in line does the loading."""
    if location.startswith("cuda"):
        card.check_index(torch.device(location))


def index_of(tensor: torch.Tensor) -> int | None:
    """None for a tensor that is on no card, or has no memory of its own."""
    buffer = _buffer(tensor)
    return None if buffer is None else int(buffer.ledger.index)


@contextmanager
def on(index: int | None) -> Iterator[None]:
    """New tensors go to that card, wherever their inputs are."""
    with _lock:
        before, _choice.index = _choice.index, index
        if index is not None:
            card.ledger = card.ledgers[index]
        try:
            yield
        finally:
            _choice.index = before


def copy_to(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """A copy on that card, without a gradient."""
    if not tensor.is_cpu:
        card.note("trainprobe::upload", bytes=tensor.nbytes, waits=False)
    with on(index):
        return torch._C.TensorBase.to(tensor.detach(), DEVICE, copy=True)


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, index: int) -> torch.Tensor:
        ctx.source = index_of(tensor)
        return copy_to(tensor, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return Move.apply(gradient, ctx.source), None


class _Routing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _lock:
            if _choice.index is None:
                _follow(func, args)
            if not (card.ledger.is_replica and _choice.index is None):
                return func(*args, **(kwargs or {}))
            calls, count = card.sequence, len(card.sequence)
            try:
                return func(*args, **(kwargs or {}))
            finally:
                del calls[count:]  # a replica works beside the first card, and adds no time


def _follow(func: Any, args: Any) -> None:
    """An operator without inputs is part of a larger one, and stays where the last one ran."""
    firsts = (arg[0] if isinstance(arg, list | tuple) and arg else arg for arg in args)
    buffers = [buffer for buffer in map(_buffer, firsts) if buffer is not None and buffer.held]
    if not buffers:
        return
    card.ledger = buffers[0].ledger
    other = next((buffer for buffer in buffers if buffer.ledger is not card.ledger), None)
    if other is None or func.name().partition(".")[0] in _ACROSS:
        return
    if not card.thread.in_backward and "weights" in (b.held[1].role for b in buffers):
        raise RuntimeError(_MISMATCH.format(card.ledger.index, other.ledger.index))


def _buffer(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not torch._C._has_storage(value):
        return None
    try:
        return getattr(storage_of(value), "buffer", None)
    except (NotImplementedError, RuntimeError):  # wrapped by a torch.func transform
        return None


def _by_card(group: Any) -> Any:
    """Optimizers and clipping call one foreach operator for each device."""

    def grouped(lists: Any, with_indices: bool = False) -> dict[Any, Any]:
        places: dict[int | None, list[int]] = {}
        for position, tensor in enumerate(lists[0]):
            places.setdefault(index_of(tensor), []).append(position)
        found = {}
        for index, positions in places.items():
            part = [[each[p] for p in positions] if each else each for each in lists]
            for (device, dtype), (tensors, indices) in group(part, with_indices).items():
                device = device if index is None else torch.device("cuda", index)
                found[device, dtype] = tensors, [positions[i] for i in indices]
        return found

    return grouped
