"""bitsandbytes with its C library replaced, so that its own CUDA code makes the temporaries."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.gpu.device import backend, host, native, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import BLANK, buffer_of
from trainprobe.gpu.libraries.stand_ins.launches import adopt, launch, mirrors
from trainprobe.gpu.nested import each, leaves
from trainprobe.when_imported import when_imported

_OUTLIER_SHARE = 0.001  # of the features, as Dettmers et al. (2022) found in large models
_PAGED = (
    "The paged optimizer's state is not counted: it lies outside torch's allocator, and the driver "
    "moves it to the host when the card is full, which slows the step."
)

_handed: dict[int, weakref.ref[torch.Tensor]] = {}  # by pointer, since the last launch


def install() -> None:
    if card.kind != "cuda":
        return
    native.pointer_takers["bitsandbytes"] = _note_pointer
    when_imported("bitsandbytes.cuda_specs", _hide_the_driver)
    when_imported("bitsandbytes.cextension", _replace_library)
    when_imported("bitsandbytes.functional", _page_on_the_host)
    when_imported("bitsandbytes._ops", _take_cuda_kernels)


def _note_pointer(pointer: int, tensor: torch.Tensor) -> None:
    _handed[pointer] = weakref.ref(tensor)


def _hide_the_driver(specs: Any) -> None:
    specs.get_cuda_specs = lambda: None  # so only the CPU's library is loaded


class _Library:
    compiled_with_cuda = True

    def __init__(self, on_cpu: Any) -> None:
        self._on_cpu = on_cpu

    def __getattr__(self, name: str) -> Any:
        if "cpu" in name or name.startswith("_"):
            return getattr(self._on_cpu, name)
        return functools.partial(_call, name)


def _call(name: str, *args: Any) -> int:
    """A C function writes the tensors that nothing has filled yet. An optimizer's writes all."""
    found = (_handed.get(getattr(arg, "value", arg)) for arg in args if _is_pointer(arg))
    tensors = [tensor for ref in found if ref and (tensor := ref()) is not None]
    _handed.clear()
    if not tensors:
        return 0
    if "grad" in name:
        launch(f"bitsandbytes::{name}", tensors, tensors)
        return 0
    written = [t for t in tensors if buffer_of(t).node is BLANK] or tensors[-1:]
    read = [t for t in tensors if not any(t is other for other in written)]
    launch(f"bitsandbytes::{name}", read, written, rows=int("igemm" in name))
    return 0


def _is_pointer(arg: Any) -> bool:
    return type(arg) is int or type(arg).__name__ == "c_void_p"


def _replace_library(cextension: Any) -> None:
    cextension.lib = _Library(cextension.lib)
    torch._C._cuda_getCurrentRawStream = lambda index: 0  # type: ignore[assignment]


def _page_on_the_host(functional: Any) -> None:
    def get_paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> Any:
        card.assume(_PAGED)
        storage = (host.zeros if card.real else host.hollow)(math.prod(shape) * dtype.itemsize)
        paged: Any = host.view(storage, dtype, (math.prod(shape),), (1,), 0).view(shape)
        paged.is_paged, paged.page_deviceid = True, card.device.index
        return paged

    functional.get_paged = get_paged


def _take_cuda_kernels(ops: Any) -> None:
    register = ops.register_kernel

    def register_kernel(name: str, device: str, *rest: Any) -> Any:
        if device != "cuda":
            return register(name, device, *rest)
        return functools.partial(_implement, name)

    ops.register_kernel = register_kernel


def _implement(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    guessing = _assuming_outliers(kernel) if name.endswith("int8_vectorwise_quant") else kernel

    def run(*args: Any, **kwargs: Any) -> Any:
        return _computed(name, kernel, args, kwargs) if card.real else guessing(*args, **kwargs)

    backend.implement(name, run, backend.KEY)
    return kernel


def _assuming_outliers(quantise: Callable[..., Any]) -> Callable[..., Any]:
    """Which columns stay in 16 bits depends on activations that were not computed."""

    def kernel(rows: torch.Tensor, threshold: float = 0.0) -> Any:
        if not threshold:
            return quantise(rows)
        card.assume(f"In 8-bit layers, {_OUTLIER_SHARE:.1%} of features are taken to be outliers.")
        quantised, scales, _ = quantise(rows)
        (rows.abs() >= threshold).any(dim=0)
        card.note("trainprobe::download", bytes=1, waits=True)
        columns = math.ceil(rows.shape[-1] * _OUTLIER_SHARE)
        return quantised, scales, torch.arange(columns, device=rows.device)

    return kernel


def _computed(name: str, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The CUDA code's allocations, with the values of the library's own code for the CPU."""
    tensors = leaves(torch.Tensor, (args, kwargs))
    copies = mirrors(tensors)
    supply = iter(copies)
    host_args, host_kwargs = each(torch.Tensor, lambda _: next(supply), (args, kwargs))
    op: Any = backend.find(name)
    try:
        with host.plain_torch():
            expected = op(*host_args, **host_kwargs)
    except NotImplementedError:
        raise card.refuse(f"{name} has no CPU kernel to give real values") from None
    result = kernel(*args, **kwargs)
    for tensor, copy in zip(tensors, copies, strict=True):
        if not values.is_exact(tensor):
            adopt(tensor, copy)
    with host.plain_torch():
        for made, right in zip(
            *(leaves(torch.Tensor, r) for r in (result, expected)), strict=False
        ):
            values.assign(made, right.clone(), exact=True)
    return result
