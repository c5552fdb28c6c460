"""Native kernels as launches: the memory around them is taken in Python, so they need not run."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import Layout, buffer_of, storage_of
from trainprobe.records.activity import Operator

_recorded: dict[tuple[Any, ...], int] = {}


def launch(
    name: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor], **facts: Any
) -> None:
    """Record one kernel for the time model. What it writes counts as guessed from now on."""
    forms = [tuple((t.shape, t.stride(), t.dtype) for t in group) for group in (read, written)]
    key = (name, *forms, *facts.values())
    if key not in _recorded:
        given, changed = ([Layout.strided(*form).spec() for form in group] for group in forms)
        _recorded[key] = len(card.operators)
        card.operators.append(Operator(name, {"read": given, **facts}, (), tuple(changed)))
    card.sequence.append(_recorded[key])
    for tensor in written:
        if not tensor.is_cpu:
            values.forget(tensor)


def mirrors(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Copies on the CPU that share storages as the originals do. CPU tensors stay themselves."""
    copies: dict[int, Any] = {}

    def mirror(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor.detach()
        if (key := id(buffer_of(tensor))) not in copies:
            copies[key] = storage_of(values.read(tensor)[0]).clone()
        offset = int(tensor.storage_offset())
        return host.view(copies[key], tensor.dtype, tensor.shape, tensor.stride(), offset)

    return [mirror(tensor) for tensor in tensors]


def adopt(tensor: torch.Tensor, mirror: torch.Tensor) -> None:
    """Give a virtual tensor's storage the contents of its mirror's."""
    if not tensor.is_cpu:
        values.hold(tensor, storage_of(mirror))
