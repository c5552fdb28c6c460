"""Copies between the host and the virtual GPU, and reads of single values."""

from typing import Any

import torch

from trainprobe.gpu.device import hollow, host, plausible, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute
from trainprobe.gpu.device.tensors import Layout, buffer_of, new_tensor

aten = torch.ops.aten

_KEPT_DATA = 1 << 20  # more floats than this are images or features, whose values decide nothing


def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if isinstance(source, torch.Tensor) and source.is_cpu and source.dim():
        _note("upload", target, waits=not non_blocking)
        _upload(target, source)
    elif target.is_cpu:
        _note("download", source, waits=not non_blocking)
        with host.plain_torch():
            target.detach().copy_(_download(source))
    else:
        execute(aten.copy_.default, target, source)
    return target


def to_copy(
    source: torch.Tensor,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    options: dict[str, Any] = {
        "dtype": dtype or source.dtype,
        "memory_format": memory_format or torch.preserve_format,
    }
    if not source.is_cpu and (device is None or device.type not in ("cpu", "meta")):
        return execute(aten._to_copy.default, source, **options)
    with host.plain_torch():
        form = torch.empty_strided(source.shape, source.stride(), device="meta")
        form = torch.empty_like(form, **options)
    if device is not None and device.type == "meta":
        return form
    new = Layout.of(form)
    if source.is_cpu:
        return copy(new_tensor(new), source, non_blocking)
    if source.numel() > values.CHEAP and _is_unknown(source):  # weights being saved, most likely
        _note("download", source, waits=not non_blocking)
        return host.view(host.hollow(new.nbytes), new.dtype, new.shape, new.stride, 0)
    target = torch.empty_strided(new.shape, new.stride, dtype=new.dtype, device="cpu")
    return copy(target, source, non_blocking)


def item(tensor: torch.Tensor) -> Any:
    _note("download", tensor, waits=True)
    found = _download(tensor)
    if not found.is_floating_point() and not values.is_exact(tensor):
        card.guessed("branch", "Tensor.item")
    return found.item()


def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.is_floating_point():
        is_weight = isinstance(source, torch.nn.Parameter) or target.requires_grad
        limit = 0 if hollow.is_hollow(source) else hollow.LARGE if is_weight else _KEPT_DATA
    else:
        limit = values.LIMIT
    if not card.real and source.numel() > limit:
        torch.broadcast_shapes(target.shape, source.shape)
        values.forget(target)
    elif Layout.of(target).nbytes == buffer_of(target).nbytes == target.nbytes:
        with host.plain_torch():
            kept = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype)
            values.assign(target, kept.copy_(source), exact=True)
    else:
        execute(aten.copy_.default, target, source)


def _is_unknown(tensor: torch.Tensor) -> bool:
    """Whether these are floats that would take long to compute, and mean little."""
    if card.real or not tensor.is_floating_point():
        return False
    return not values.is_cheap(tensor)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    if _is_unknown(tensor) and not (values.is_exact(tensor) and tensor.numel() <= values.CHEAP):
        storage = plausible.storage(tensor.nbytes, tensor.dtype)
        flat = host.view(storage, tensor.dtype, (tensor.numel(),), (1,), 0)
        return flat.view(tensor.shape)
    return values.read(tensor)[0]


def _note(direction: str, tensor: torch.Tensor, waits: bool) -> None:
    card.note(f"trainprobe::{direction}", bytes=tensor.nbytes, waits=waits)
    if waits:
        card.synchronize()
