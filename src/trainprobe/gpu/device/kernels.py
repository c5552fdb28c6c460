"""Puts kernels on the virtual GPU: one for nearly every operator, and the few special ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.gpu.device import backend, ends, plans, selection, transfers, values
from trainprobe.gpu.device.backend import KEY, implement, on_cpu_kernel
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute, resize, run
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


def install() -> None:
    ends.install()
    backend.library("_").fallback(backend.timed(execute), KEY)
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
    find = functools.cache(lambda: plans.operation(backend.find(name)))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        known = find()
        return execute(known.op, *args, **kwargs) if known.op.is_view else run(known, args, kwargs)

    return kernel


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
        "nonzero": selection.nonzero,
        "index.Tensor": selection.index,
        "masked_select": selection.masked_select,
        "convolution": _convolve,
        "_convolution": lambda *args: execute(aten.convolution.default, *args[:9]),
        "_is_all_true": _validate,
        "_linalg_check_errors": _check_factorisation,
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


def _convolve(*args: Any) -> torch.Tensor:
    """TorchScript's tracer does not record this operator, but the one that it calls on CUDA."""
    if torch._C._get_tracing_state():
        return aten._convolution.default(*args, False, False, True, True)
    return execute(aten.convolution.default, *args)


def _validate(valid: torch.Tensor) -> torch.Tensor:
    """How torch.distributions checks its arguments. Made-up numbers must not fail the check."""
    result = valid.all()
    if not (card.real or (values.is_exact(result) and values.is_cheap(result))):
        values.assign(result, torch.ones((), dtype=result.dtype, device="cpu"), exact=True)
    return result


def _check_factorisation(info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    """A made-up matrix is rarely positive definite, which says nothing of the real one."""
    if values.is_exact(info):
        found, exact = values.read(info)
        if exact:
            aten._linalg_check_errors(found, name, is_matrix=is_matrix)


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
