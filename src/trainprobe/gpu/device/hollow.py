"""Large weights that take neither time nor memory while they are still on the CPU.

The fast path drops the values of a large weight when it reaches the virtual GPU, so there is no
use in initialising, converting or copying them first. Such a weight gets a hollow storage: zero
pages that nothing touches. Writes to it are skipped, and copies of it are hollow too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainprobe.gpu.device import host
from trainprobe.gpu.device.backend import replace_function
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import Layout, storage_of

LARGE = 1 << 16  # elements; smaller weights keep their values

_WRITES = (
    "normal_", "uniform_", "fill_", "zero_", "erfinv_", "mul_", "div_", "add_", "clamp_", "copy_",
)  # fmt: skip
_COPIES = ("to", "half", "bfloat16", "float", "clone", "contiguous")
_INITIALISERS = ("trunc_normal_", "orthogonal_", "sparse_")  # these compute before they write
_PLAIN = (torch.Tensor, nn.Parameter)


def install() -> None:
    for name in _WRITES:
        setattr(torch.Tensor, name, _skipping(getattr(torch.Tensor, name)))
    for name in _INITIALISERS:
        setattr(nn.init, name, _skipping(getattr(nn.init, name)))
    for name in _COPIES:
        setattr(torch.Tensor, name, _copying(name, getattr(torch.Tensor, name)))
    wrappers = {"empty": _marking, "empty_like": _marking, "cat": _joining, "stack": _joining}
    for name, wrap in wrappers.items():
        replace_function(name, wrap(getattr(torch, name)))
    nn.modules.module.register_module_parameter_registration_hook(_hollow_out)


def is_hollow(tensor: Any) -> bool:
    return _is_plain_cpu(tensor) and hasattr(storage_of(tensor), "hollow")


def is_large(shape: Any, dtype: torch.dtype) -> bool:
    return not card.real and dtype.is_floating_point and torch.Size(shape).numel() > LARGE


def like(form: torch.Tensor, is_mapped: bool = False) -> torch.Tensor:
    shape, stride, dtype, nbytes = Layout.of(form)
    storage = host.hollow_file(nbytes) if is_mapped else host.hollow(nbytes)
    return host.view(storage, dtype, shape, stride, 0)


def _is_plain_cpu(tensor: Any) -> bool:
    if type(tensor) not in _PLAIN or not tensor.is_cpu:
        return False
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return torch._C._has_storage(tensor) and not is_wrapped(tensor)


def _hollow_out(module: nn.Module, name: str, weight: Any) -> None:
    """Only a weight that nothing has written yet: other values may be needed on the CPU."""
    from_empty = _is_plain_cpu(weight) and hasattr(storage_of(weight), "from_empty")
    if from_empty and not weight.is_inference() and weight._version == 0:
        weight.data = like(weight)


def _marking(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def marking(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = factory(*args, **kwargs)
        if _is_plain_cpu(tensor) and is_large(tensor.shape, tensor.dtype):
            storage_of(tensor).from_empty = True
        return tensor

    return marking


def _skipping(write: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(write)
    def skipping(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_hollow(tensor) and not _is_tracked(tensor):
            return tensor
        return write(tensor, *args, **kwargs)

    return skipping


def _copying(name: str, copy: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(copy)
    def copying(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not is_hollow(tensor) or _is_tracked(tensor):
            return copy(tensor, *args, **kwargs)
        if name == "to" and _leaves_the_cpu(args, kwargs):
            return copy(tensor, *args, **kwargs)
        corner = host.view(host.zeros(16), tensor.dtype, [1] * tensor.dim(), [1] * tensor.dim(), 0)
        dtype = copy(corner, *args, **kwargs).dtype
        default = torch.contiguous_format if name == "contiguous" else torch.preserve_format
        memory_format = kwargs.get("memory_format", default)
        form = torch.empty_like(tensor, dtype=dtype, device="meta", memory_format=memory_format)
        unchanged = dtype == tensor.dtype and form.stride() == tensor.stride()
        return tensor if unchanged and name != "clone" and not kwargs.get("copy") else like(form)

    return copying


def _leaves_the_cpu(args: Any, kwargs: Any) -> bool:
    options = {name: value for name, value in kwargs.items() if name != "copy"}
    device = torch._C._nn._parse_to(*args[:3], **options)[0]
    return device is not None and device.type != "cpu"


def _joining(join: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Loaders fuse the weights of experts and projections."""

    @functools.wraps(join)
    def joining(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        listed = isinstance(tensors, list | tuple) and tensors and "out" not in kwargs
        if listed and all(is_hollow(part) and not _is_tracked(part) for part in tensors):
            return like(join([part.detach().to("meta") for part in tensors], *args, **kwargs))
        return join(tensors, *args, **kwargs)

    return joining


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
