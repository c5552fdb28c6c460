"""Changes the built-in torch.device, to which the accelerator is the virtual device's own name."""

import ctypes
from typing import Any

import torch

from trainprobe.gpu.device.backend import NAME
from trainprobe.gpu.device.card import card

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_NEW = 65  # Py_tp_new
_WORDS_BEFORE_FLAGS = 19  # in a PyTypeObject, after the head that every object has


def install() -> None:
    kind: Any = torch.device
    create, native_type = _constructor(kind), kind.type

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is int and not kwargs:
            args = card.kind, args[0]  # so that torch.device(0) equals a tensor's cuda:0
        return create(cls, args, kwargs)

    def named_type(device: torch.device) -> str:
        name = native_type.__get__(device)
        return card.kind if name == NAME else name

    _unlock(kind)
    kind.__new__, kind.type = staticmethod(new), property(named_type)


def _constructor(kind: type) -> Any:
    """The C function itself, since `kind.__new__` would call whatever has replaced it."""
    anything = ctypes.py_object
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, anything, ctypes.c_int)
    address = slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _NEW)
    return ctypes.PYFUNCTYPE(anything, anything, anything, anything)(address)


def _unlock(kind: type) -> None:
    """Let setattr() change a built-in class."""
    offset = object.__basicsize__ + _WORDS_BEFORE_FLAGS * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(id(kind) + offset)
    assert flags.value == kind.__flags__, "this Python lays out its classes in a new way"
    flags.value &= ~_IMMUTABLE
