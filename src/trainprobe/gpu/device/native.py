"""Keeps virtual tensors away from native code, which would read their pointers.

Each refusal names the package, and is remembered even if the program catches it.
"""

import functools
import importlib.machinery
import mmap
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

import torch

from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import is_virtual
from trainprobe.gpu.nested import leaves

_FOREIGN_CALLS = {"ctypes", "c_void_p"}
_LINKS_TO_TORCH = (b"libc10", b"c10.dll")
_HEADER_BYTES = 32 << 20

# Packages whose native code has a stand-in, which hears of the tensor behind each pointer.
pointer_takers: dict[str, Callable[[int, torch.Tensor], None]] = {}


def reason(name: str) -> str:
    return f"it uses {name}, whose native CUDA code needs a real GPU"


def install() -> None:
    _guard_pointers()
    _guard_extensions()


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _guard_pointers() -> None:
    """Pointers are harmless as identities, so only those on their way out of Python are refused."""
    tensor_class: Any = torch.Tensor
    data_ptr, export = tensor_class.data_ptr, tensor_class.__dlpack__

    def guarded_data_ptr(tensor: torch.Tensor) -> int:
        caller = sys._getframe(1)
        if (taker := pointer_takers.get(package_of(caller))) and is_virtual(tensor):
            taker(data_ptr(tensor), tensor)
        elif _FOREIGN_CALLS.intersection(caller.f_code.co_names) and is_virtual(tensor):
            package = package_of(caller)
            if package != "torch":  # which only asks whether it is empty, and then copies it
                raise card.refuse(reason("ctypes" if package == "__main__" else package))
        return data_ptr(tensor)

    def guarded_export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_virtual(tensor):
            raise card.refuse("it shares a GPU tensor with another library through DLPack")
        return export(tensor, *args, **kwargs)

    tensor_class.data_ptr, tensor_class.__dlpack__ = guarded_data_ptr, guarded_export


def _guard_extensions() -> None:
    """Operators go through the dispatcher and are safe. Functions of a C++ extension are not."""
    loader: Any = importlib.machinery.ExtensionFileLoader
    execute = loader.exec_module

    def exec_module(self: Any, module: ModuleType) -> None:
        execute(self, module)
        if not module.__name__.startswith(("torch.", "functorch.")) and _links_to_torch(self.path):
            for name, value in list(vars(module).items()):
                if isinstance(value, BuiltinFunctionType):
                    setattr(module, name, _guarded(value, module.__name__))

    loader.exec_module = exec_module


def _links_to_torch(path: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(name, 0, _HEADER_BYTES) >= 0 for name in _LINKS_TO_TORCH)
    except (OSError, ValueError):
        return False


def _guarded(function: Callable[..., Any], extension: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_virtual, leaves(torch.Tensor, (args, kwargs)))):
            raise card.refuse(reason(f"the extension {extension}"))
        return function(*args, **kwargs)

    return guarded
