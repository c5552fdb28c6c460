"""Puts kernels on the virtual GPU: one for nearly every operator, and the few special ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.gpu.device import backend, transfers, values
from trainprobe.gpu.device.backend import KEY, implement, on_cpu_kernel
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute, resize
from trainprobe.gpu.device.tensors import (
    Layout,
    buffer_of,
    new_storage,
    new_tensor,
    point,
    storage_of,
)

aten = torch.ops.aten
_empty = torch.empty

# One kernel on CUDA, which a composite would take apart. Those with a CPU kernel are found below.
_WHOLE = (
    "convolution", "convolution_backward", "_fused_rms_norm", "_grouped_mm", "native_group_norm",
)  # fmt: skip
_MASKS = (torch.bool, torch.uint8)


def install() -> None:
    backend.library("_").fallback(execute, KEY)
    special = _special_kernels()
    for name in _fused_operators() - special.keys():
        implement(name, _deferred(name), KEY)
    for name, kernel in special.items():
        implement(name, kernel, KEY)
    # Every factory builds on these, so a request for "cuda" lands here from any thread or language.
    disguise = card.kind.upper()
    implement("empty.memory_format", _new, disguise)
    implement("empty_strided", _new_strided, disguise)
    implement("_to_copy", transfers.to_copy, disguise)
    for name in ("tril_indices", "triu_indices", "_efficientzerotensor"):
        implement(name, _deferred(f"aten::{name}"), disguise)
    # This lets Module.to() keep each parameter's identity, as it does on CUDA.
    backend.replace_composite(
        "_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout
    )


def _fused_operators() -> set[str]:
    """Operators whose generic composite would be chosen ahead of the fallback."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    composite = {*registered("CompositeExplicitAutograd")}
    composite |= {*registered("CompositeExplicitAutogradNonFunctional")}
    names = composite & {*registered("CPU")}
    names |= {n for n in composite if n.startswith("aten::_foreach_") and not n.endswith("out")}
    names |= {f"aten::{name}" for name in _WHOLE if backend.find(name)}
    return {name for name in names if name.startswith("aten::")}


def _deferred(name: str) -> Callable[..., Any]:
    """Looking up a thousand operators would slow the start, so each waits for its first call."""
    find = functools.cache(lambda: backend.find(name))
    return lambda *args, **kwargs: execute(find(), *args, **kwargs)


def _special_kernels() -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "empty.memory_format": _new,
        "empty_strided": _new_strided,
        "resize_": _resize,
        "set_": lambda tensor: point(tensor, new_storage(0), 0, (0,), (1,)),
        "set_.source_Storage": _set_whole,
        "set_.source_Storage_storage_offset": _set,
        "set_.source_Tensor": lambda tensor, source: _set(
            tensor, storage_of(source), source.storage_offset(), source.shape, source.stride()
        ),
        "is_set_to": functools.partial(on_cpu_kernel, aten.is_set_to.default),
        "record_stream": lambda tensor, stream: None,  # served by Tensor.record_stream
        "copy_": transfers.copy,
        "_to_copy": transfers.to_copy,
        "_local_scalar_dense": transfers.item,
        "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
        "nonzero": _nonzero,
        "index.Tensor": _index,
        "masked_select": lambda tensor, mask: _select(*torch.broadcast_tensors(tensor, mask)),
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
        "_foreach_copy_": _copy_each,
    }
    return {f"aten::{name}": kernel for name, kernel in kernels.items()}


@functools.lru_cache(maxsize=4096)
def _dense(shape: tuple[int, ...], dtype: torch.dtype, memory_format: Any) -> Layout:
    return Layout.of(_empty(shape, dtype=dtype, device="meta", memory_format=memory_format))


def _new(size: Any, dtype: Any = None, memory_format: Any = None, **options: Any) -> torch.Tensor:
    card.check_index(options.get("device"))
    return new_tensor(_dense(tuple(size), dtype or torch.get_default_dtype(), memory_format))


def _new_strided(size: Any, stride: Any, dtype: Any = None, **options: Any) -> torch.Tensor:
    card.check_index(options.get("device"))
    return new_tensor(Layout.strided(size, stride, dtype or torch.get_default_dtype()))


def _resize(tensor: torch.Tensor, size: Any, memory_format: Any = None) -> torch.Tensor:
    if tuple(size) != tensor.shape or memory_format is not None:
        resize(tensor, _dense(tuple(size), tensor.dtype, memory_format))
    return tensor


def _set(tensor: torch.Tensor, storage: Any, offset: int, size: Any, stride: Any = ()) -> Any:
    stride = stride or _dense(tuple(size), tensor.dtype, None).stride
    return point(tensor, storage, offset, size, stride)


def _set_whole(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set(tensor, storage, 0, (storage.nbytes() // tensor.element_size(),))


def _nonzero(tensor: torch.Tensor) -> torch.Tensor:
    if card.real or tensor.numel() <= values.LIMIT:
        return execute(aten.nonzero.default, tensor)
    card.guessed("shape", "aten::nonzero")  # too many to look at, so take the upper bound
    found = new_tensor(_dense((tensor.numel(), tensor.dim()), torch.int64, None))
    values.forget(found)
    return found


def _index(tensor: torch.Tensor, indices: list[Any]) -> torch.Tensor:
    """As on CUDA, masks become indices first. Only they are needed to know the shape."""
    expanded: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS or index.dim() == 0:
            expanded.append(index)
            continue
        covered = tensor.shape[len(expanded) : len(expanded) + index.dim()]
        if index.shape != covered:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(tensor.shape)}"
            )
        expanded.extend(index.nonzero().unbind(1))
    return execute(aten.index.Tensor, tensor, expanded)


def _select(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return _index(torch.atleast_1d(tensor), [torch.atleast_1d(mask)])


def _unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, scale: torch.Tensor) -> None:
    """Guessed gradients must not look like an overflow, or no step would ever be taken."""
    flag = buffer_of(found_inf)
    before = flag.node, flag.index
    execute(aten._amp_foreach_non_finite_check_and_unscale_.default, gradients, found_inf, scale)
    if not values.is_exact(found_inf):
        flag.node, flag.index = before


def _copy_each(targets: list[Any], sources: list[Any], non_blocking: bool = False) -> None:
    if any(tensor.is_cpu for tensor in (*targets, *sources)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)
    else:
        execute(aten._foreach_copy_.default, targets, sources)
