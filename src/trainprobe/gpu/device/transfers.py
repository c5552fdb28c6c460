"""Copies between the host and the virtual GPU, and reads of single values."""

import functools
from typing import Any

import torch

from trainprobe.gpu.device import ends, hollow, host, plausible, sampling, values
from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute
from trainprobe.gpu.device.tensors import Layout, buffer_of, new_tensor, storage_of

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
        if ends.origin_of(source) is ends.Origin.COUNT:  # on the host it may become any size
            card.guessed("shape", "Tensor.cpu")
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
    dtype, memory_format = dtype or source.dtype, memory_format or torch.preserve_format
    kind = None if device is None or device == DEVICE else device.type
    if not source.is_cpu and kind not in ("cpu", "meta"):
        return execute(aten._to_copy.default, source, dtype=dtype, memory_format=memory_format)
    new = _layout_of_copy(source.shape, source.stride(), dtype, memory_format)
    if kind == "meta":
        return torch.empty_strided(new.shape, new.stride, dtype=dtype, device="meta")
    if source.is_cpu:
        return copy(new_tensor(new), source, non_blocking)
    if source.numel() > values.CHEAP and _is_unknown(source):  # weights being saved, most likely
        card.has_given_guesses = True
        _note("download", source, waits=not non_blocking)
        return host.view(host.hollow(new.nbytes), new.dtype, new.shape, new.stride, 0)
    target = torch.empty_strided(new.shape, new.stride, dtype=new.dtype, device="cpu")
    return copy(target, source, non_blocking)


@functools.lru_cache(maxsize=4096)
def _layout_of_copy(shape: Any, stride: Any, dtype: torch.dtype, memory_format: Any) -> Layout:
    with host.plain_torch():
        form = torch.empty_strided(shape, stride, device="meta")
        return Layout.of(torch.empty_like(form, dtype=dtype, memory_format=memory_format))


def item(tensor: torch.Tensor) -> Any:
    _note("download", tensor, waits=True)
    if tensor.dtype is torch.int64 and not card.real:
        _count_large_mask(tensor)
    found = _download(tensor)
    if not found.is_floating_point() and not values.is_exact(tensor):
        is_count = ends.origin_of(tensor) is ends.Origin.COUNT
        card.guessed("shape" if is_count else "branch", "Tensor.item")
    return found.item()


def _count_large_mask(total: torch.Tensor) -> None:
    """The sum of a mask that is too large to compute agrees with what the mask selects."""
    node = values.freeze(total).node
    if (
        node.call
        and node.plan
        and node.plan.name == "aten::sum"
        and total.nbytes == buffer_of(total).nbytes
    ):
        mask = node.inputs[0]
        if mask.dtype is torch.bool and mask.shape.numel() > values.LIMIT:
            if card.on_read is not None:
                card.on_read(total)
            count = torch.tensor([sampling.count(mask, "aten::sum")], device="cpu")
            node.storages[0] = count.untyped_storage()
            node.drop_recipe(exact=False)


def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.is_floating_point():
        is_weight = isinstance(source, torch.nn.Parameter) or target.requires_grad
        limit = 0 if hollow.is_hollow(source) else hollow.LARGE if is_weight else _KEPT_DATA
    else:
        limit = 0 if hollow.is_hollow(source) else values.LIMIT
    if not card.real and source.numel() > limit:
        if target.shape != source.shape:
            torch.broadcast_shapes(target.shape, source.shape)
        values.forget(target)
    elif _is_twin(target, source):
        values.hold(target, storage_of(host.duplicate(source)))
    elif Layout.of(target).nbytes == buffer_of(target).nbytes == target.nbytes:
        with host.plain_torch():
            kept = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype)
            values.assign(target, kept.copy_(source), exact=True)
    else:
        execute(aten.copy_.default, target, source)


def _is_twin(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a clone of the source has just the bytes that the target's storage should."""
    return (
        type(source) is torch.Tensor
        and source.dtype is target.dtype
        and source.shape == target.shape
        and source.is_contiguous()
        and target.is_contiguous()
        and buffer_of(target).nbytes == target.nbytes
    )


def _is_unknown(tensor: torch.Tensor) -> bool:
    """Whether these are floats that would take long to compute, and mean little."""
    if card.real or not tensor.is_floating_point():
        return False
    return not values.is_cheap(tensor)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    if _is_unknown(tensor) and not (values.is_exact(tensor) and tensor.numel() <= values.CHEAP):
        card.has_given_guesses = True
        storage = plausible.storage(tensor.nbytes, tensor.dtype)
        flat = host.view(storage, tensor.dtype, (tensor.numel(),), (1,), 0)
        return flat.view(tensor.shape)
    found, is_exact = values.read(tensor)
    card.has_given_guesses |= not is_exact
    return found


def _note(direction: str, tensor: torch.Tensor, waits: bool) -> None:
    card.note(f"trainprobe::{direction}", bytes=tensor.nbytes, waits=waits)
    if waits:
        card.synchronize()
