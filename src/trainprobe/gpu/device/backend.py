"""Registers the PrivateUse1 device that stands in for CUDA, and the kernels on it."""

import ctypes
import functools
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "privateuseone"
DEVICE = torch.device(NAME, 0)
KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
AUTOCAST_KEY = "AutocastPrivateUse1"

Op = Any  # torch._ops.OpOverload, whose generic parameters differ between releases

_DeviceType: Any = torch._C._autograd.DeviceType
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VALUE_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_REGISTRY = b"_ZN3c104impl26device_guard_impl_registryE"


class Unsupported(NotImplementedError):
    """The program needs something that the virtual GPU cannot model."""


class _Guard(torch._C._acc.DeviceGuard):
    """C++ calls this from destructors, even while a Python exception passes through backward().

    Returning with that exception still set would abort the process, so it is taken aside, and
    the wrapper of the autograd engine raises it again.
    """

    def type_(self) -> Any:
        try:
            _raise_if_pending()
        except BaseException as error:
            interrupted.append(error)
        return _TYPE


interrupted: list[BaseException] = []
_now, _frame = time.perf_counter, sys._getframe
_TYPE = _DeviceType.PrivateUse1
_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is set after any call


def register(disguise: str) -> None:
    """Create the device. `disguise` is the device type that it answers to."""
    _setup_privateuseone_for_python_backend(NAME, device_guard=_Guard())
    _silence_guard(getattr(_DeviceType, disguise.upper()))


def _silence_guard(kind: Any) -> None:
    """Give a device type the CPU's guard, which does nothing.

    CUDA's own guard needs a driver, and CPU builds have none at all.
    """
    folder = Path(torch.__file__).parent / "lib"
    name = {"win32": "c10.dll", "darwin": "libc10.dylib"}.get(sys.platform, "libc10.so")
    symbol = _REGISTRY
    if sys.platform == "win32":
        pattern = rb"\?device_guard_impl_registry@impl@c10@@[^\0]+"
        symbol = re.findall(pattern, (folder / name).read_bytes())[0]
    # Distributions that keep the library elsewhere have loaded it already, under this name.
    c10 = ctypes.CDLL(str(folder / name) if (folder / name).exists() else name)
    guards = (ctypes.c_void_p * (int(_DeviceType.PrivateUse1) + 1)).in_dll(c10, symbol.decode())
    guards[int(kind)] = guards[int(_DeviceType.CPU)]


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Registrations last as long as their library, so each is kept."""
    return torch.library.Library(namespace, "IMPL")


class Busy:
    """The time that the simulator has spent in kernels, which is not the program's."""

    seconds = 0.0
    # Of the kernel that is running:
    since = 0.0
    caller: FrameType | None = None
    place: Any = None  # that its memory is put down to


busy = Busy()


def timed(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if busy.since:
            return kernel(*args, **kwargs)
        busy.since = began = _now()
        busy.caller, busy.place = _frame().f_back, None
        try:
            return kernel(*args, **kwargs)
        finally:
            busy.since, busy.caller, busy.place = 0.0, None, None
            busy.seconds += _now() - began

    return run


def implement(name: str, kernel: Callable[..., Any], *keys: str) -> None:
    """Register `kernel` for an operator such as "aten::add.Tensor"."""
    namespace, _, operator = name.rpartition("::")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # replacing a kernel is the purpose
        for key in keys:
            library(namespace or "aten").impl(operator, timed(kernel), key)


def replace_composite(name: str, kernel: Callable[..., Any]) -> None:
    """Replace an operator that is made of others, with or without inference mode."""
    implement(name, kernel, AUTOGRAD_KEY, KEY)


def replace_function(name: str, function: Callable[..., Any]) -> None:
    """Replace `torch.NAME`, which TorchScript must still know as its operator."""
    torch.jit._builtins._register_builtin(function, f"aten::{name}")
    setattr(torch, name, function)


def find(name: str) -> Op | None:
    """The operator of that name, if this torch has it."""
    namespace, _, operator = name.rpartition("::")
    packet, _, overload = operator.partition(".")
    operators = getattr(torch.ops, namespace or "aten")
    return getattr(getattr(operators, packet, None), overload or "default", None)


def reads_values(op: Op) -> bool:
    """Whether its result, or the shape of that, needs the data on the host."""
    return any(tag in op.tags for tag in _VALUE_TAGS)


def on_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel that only touches metadata, such as a view's, whatever the device."""
    return op._handle.redispatch_boxed(CPU_KEYS, *args, **kwargs)
