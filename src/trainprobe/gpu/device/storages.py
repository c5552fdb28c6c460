"""Storages on the virtual GPU: copying, resizing, saving and loading.

The backend has no C++ allocator, so whatever would ask torch for a new storage is served here.
"""

from typing import Any

import torch

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.disguise import translate
from trainprobe.gpu.device.execute import move_contents
from trainprobe.gpu.device.tensors import as_bytes, new_storage

_Base: Any = torch._C.StorageBase
_Storage: Any = torch.UntypedStorage


def install() -> None:
    clone, cpu = _Storage.clone, _Storage.cpu
    _Storage.__new__ = staticmethod(_new)
    _Storage.device = property(lambda s: card.device if _is_virtual(s) else _Base.device.__get__(s))
    _Storage.clone = lambda s: _clone(s) if _is_virtual(s) else clone(s)
    _Storage.cpu = lambda s: _download(s) if _is_virtual(s) else cpu(s)
    _Storage.nbytes = _Storage.size = _size
    _Storage.resize_ = _resize
    _Storage.is_pinned = lambda s, device=None: hasattr(s, "pinned")
    _Storage.pin_memory = lambda s, device=None: s
    torch.serialization.register_package(0, _tag, _restore)


def _is_virtual(storage: Any) -> bool:
    return _Base.device.__get__(storage) == DEVICE


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    if translate(kwargs.get("device")) != DEVICE:
        return _Base.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return _upload(_Base.__new__(cls, *args))
    return new_storage(args[0] if args else 0)


def _size(storage: Any) -> int:
    buffer = getattr(storage, "buffer", None)
    return _Base.nbytes(storage) if buffer is None else buffer.nbytes


def _clone(storage: Any) -> Any:
    copy = new_storage(storage.nbytes())
    if storage.nbytes():
        source = values.freeze(as_bytes(storage))
        if card.real:
            move_contents(storage, copy)
        else:  # nodes never change, so both can use one
            copy.buffer.node, copy.buffer.index = source.node, source.slot
    return copy


def _download(storage: Any) -> Any:
    """Bytes have no dtype to guess by, so any that are not known exactly come as zeros."""
    if not storage.nbytes():
        return torch.UntypedStorage(0)
    data = as_bytes(storage)
    if card.real or (values.is_exact(data) and values.is_cheap(data)):
        return data.cpu().untyped_storage()
    card.has_given_guesses = True
    return host.hollow(storage.nbytes())


def _upload(storage: Any) -> Any:
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    copy = new_storage(storage.nbytes())
    if card.real or storage.nbytes() <= values.CHEAP:
        as_bytes(copy).copy_(data)
    else:
        copy.buffer.node = None
    return copy


def _resize(storage: Any, size: int) -> Any:
    """Free or regrow the memory, as FSDP does. Tensors keep their view of the old extent."""
    if not _is_virtual(storage):
        return _Base.resize_(storage, size)
    if size > _Base.nbytes(storage):
        raise card.refuse("a storage was resized beyond its first size")
    if size != storage.nbytes():
        replacement = new_storage(size)
        if size and storage.nbytes():
            move_contents(storage, replacement)
        elif size:  # what FSDP gathers for a layer
            replacement.buffer.held[1].role = "weights"
        storage.buffer = replacement.buffer
    return storage


def _tag(storage: Any) -> str | None:
    return str(card.device) if _is_virtual(storage) else None


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith(card.kind):
        return None
    return _upload(storage)
