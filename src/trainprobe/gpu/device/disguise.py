"""Makes virtual tensors answer to "cuda", by patching classes so that every thread sees it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from trainprobe.gpu.device import device_class, several
from trainprobe.gpu.device.backend import DEVICE, NAME, replace_function
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import buffer_of, is_virtual, true_device

_Base: Any = torch._C.TensorBase
_Tensor: Any = torch.Tensor
_native_set_default_type = torch.set_default_tensor_type
_FACTORIES = (
    "empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint", "randperm",
    "arange", "linspace", "eye", "tensor", "as_tensor", "asarray", "empty_like", "zeros_like",
    "ones_like", "full_like", "rand_like", "randn_like",
)  # fmt: skip
_LEGACY_TYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16,
    "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
    "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool,
}  # fmt: skip


def install() -> None:
    _Tensor.device = property(_device)
    setattr(_Tensor, f"is_{card.kind}", property(is_virtual))
    _Tensor.to = _to
    _Tensor.type = _type
    _Tensor.type_as = _type_as
    _Tensor.numpy = _numpy
    _Tensor.new_tensor = _factory(_Base.new_tensor)
    _Tensor.get_device = lambda self: self.device.index if is_virtual(self) else -1
    _Tensor.pin_memory = _pin
    _Tensor.is_pinned = lambda self, device=None: hasattr(self.untyped_storage(), "pinned")
    _Tensor.record_stream = _record_stream
    device_class.install()
    _patch_factories()
    _patch_default_device()
    _patch_parse_to()
    _patch_printing()
    if card.kind == "cuda":
        _Tensor.cuda = _cuda
        torch.set_default_tensor_type = _set_default_tensor_type
        for name, dtype in _LEGACY_TYPES.items():
            setattr(torch.cuda, f"{name}Tensor", _legacy_type(name, dtype))


def translate(device: Any) -> Any:
    """The virtual device for any spelling of the disguise; anything else, unchanged."""
    if (
        card.has_chosen
        and not card.is_several
        and type(device) in (str, torch.device)
        and device in _own_names(card.device)
    ):
        return DEVICE
    if type(device) is int:
        device = torch.device(card.kind, device)
    elif isinstance(device, str) and device.startswith(card.kind):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == card.kind:
        card.check_index(device)
        if device.index is None and not card.has_chosen:
            card.strayed("torch.cuda.set_device has not been called before the tensor")
        return DEVICE
    return device


@functools.cache
def _own_names(device: torch.device) -> frozenset[Any]:
    """The usual spellings of the simulated device, which need neither parsing nor checking."""
    return frozenset((device.type, str(device), torch.device(device.type), device))


def _device(tensor: torch.Tensor) -> torch.device:
    device = true_device(tensor)
    if device != DEVICE:
        return device
    index = several.index_of(tensor) if card.is_several else None
    return card.device if index is None else torch.device(card.kind, index)


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    index = (
        _named_card(kwargs.get("device", args[0] if args else None)) if card.is_several else None
    )
    if "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    elif args:
        args = (translate(args[0]), *args[1:])
    if index is None:
        return _Base.to(tensor, *args, **kwargs)
    if several.index_of(tensor) not in (None, index):
        tensor = several.Move.apply(tensor, index)
    with several.on(index):
        return _Base.to(tensor, *args, **kwargs)


def _named_card(device: Any) -> int | None:
    """Which of several cards it is, if it is one."""
    if isinstance(device, torch.Tensor):
        return several.index_of(device)
    if type(device) is int:
        return device
    named = torch.device(device) if isinstance(device, str | torch.device) else DEVICE
    if named == DEVICE or named.type != card.kind:
        return None
    return card.device.index if named.index is None else named.index


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
    return _to(tensor, card.kind if device is None else device, non_blocking=non_blocking, **rest)


def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return _Base.type(tensor).replace(NAME, card.kind)
    if on_cuda := _cuda_dtype(dtype):
        return tensor.to(card.device, on_cuda)
    return _Base.type(tensor, dtype, *args, **kwargs)


def _type_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _to(tensor, other) if card.is_several else _Base.type_as(tensor, other)


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    """torch's own refusal would name the backend, and so look like a limit of the simulation."""
    if not force and is_virtual(tensor):
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    return _Base.numpy(tensor, force=force)


def _cuda_dtype(kind: Any) -> torch.dtype | None:
    """The dtype of torch.cuda.FloatTensor or one of its kin, given as a class or by name."""
    name = kind if isinstance(kind, str) else getattr(kind, "legacy_name", "")
    return _LEGACY_TYPES.get(name.removeprefix("torch.cuda.").removesuffix("Tensor"))


def _set_default_tensor_type(t: Any) -> None:
    """The old way to make the GPU the default, which also moves what torch.Tensor() makes."""
    dtype = _cuda_dtype(t)
    torch.set_default_device(card.device if dtype else None)
    if dtype is None:
        _native_set_default_type(t)
    else:
        torch.set_default_dtype(dtype)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        made = _Base.__new__(cls, *args, **kwargs)
        return made.to(DEVICE) if dtype and cls is torch.Tensor else made

    _Tensor.__new__ = staticmethod(new)


def _pin(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """Pinned memory is host memory, so there is nothing to copy."""
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    tensor.untyped_storage().pinned = True  # type: ignore[attr-defined]
    return tensor


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if held := buffer_of(getattr(tensor, "_local_tensor", tensor)).held:
        card.ledger.allocator.record_stream(held[0], stream.stream_id)


def _patch_factories() -> None:
    """For what the dispatcher cannot serve: pinning, bare indexes, and not copying in as_tensor."""
    _device_constructors()  # cached now, while it still finds the originals
    for name in _FACTORIES:
        replace_function(name, _factory(getattr(torch, name)))


def _factory(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(original)
    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "device" in kwargs:
            named, kwargs["device"] = kwargs["device"], translate(kwargs["device"])
            if card.is_several and (index := _named_card(named)) is not None:
                with several.on(index):
                    return original(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin(original(*args, **kwargs))
        return original(*args, **kwargs)

    return factory


def _patch_default_device() -> None:
    """The mode passes its device to the original factories, where a bare "cuda" means the CPU."""
    apply = DeviceContext.__torch_function__

    def with_device(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _device_constructors() and (kwargs or {}).get("device") is None:
            kwargs = {**(kwargs or {}), "device": translate(self.device)}
        return apply(self, func, types, args, kwargs)

    DeviceContext.__torch_function__ = with_device  # type: ignore[method-assign]


def _patch_parse_to() -> None:
    """On a CPU build, Module.to(0) would look for an accelerator."""
    parse = torch._C._nn._parse_to

    def parse_to(*args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = torch.device(card.kind, kwargs["device"])
        if args and type(args[0]) is int:
            args = (torch.device(card.kind, args[0]), *args[1:])
        return parse(*args, **kwargs)

    torch._C._nn._parse_to = parse_to


def _patch_printing() -> None:
    """Format a copy on the host: the formatter's own operators are not the program's."""
    text = torch._tensor_str._tensor_str

    def tensor_text(tensor: torch.Tensor, indent: int) -> str:
        return text(tensor.detach().cpu() if is_virtual(tensor) else tensor, indent)

    torch._tensor_str._tensor_str = tensor_text


def _legacy_type(name: str, dtype: torch.dtype) -> type:
    """torch.cuda.FloatTensor and its kin, as constructors and in isinstance()."""
    on_cpu = getattr(torch, f"{name}Tensor")

    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
            if args and all(type(size) is int for size in args):
                return torch.empty(args, dtype=dtype, device=DEVICE)
            return on_cpu(*args).to(DEVICE)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch.Tensor) and is_virtual(value) and value.dtype == dtype

    facts = {"dtype": dtype, "is_cuda": True, "legacy_name": f"torch.cuda.{name}Tensor"}
    return Legacy(f"{name}Tensor", (), facts)
