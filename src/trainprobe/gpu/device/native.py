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
from trainprobe.when_imported import when_imported

# Without a GPU these fall back on plain operators, whose memory is not that of the real run.
_NEVER_SIMULATED = ("bitsandbytes", "deepspeed", "flash_attn")
_FOREIGN_CALLS = {"ctypes", "c_void_p"}
_COPIES_FIRST = "torch.export.pt2_archive._package"  # it only asks if a pointer is null
_LINKS_TO_TORCH = (b"libc10", b"c10.dll")
_HEADER_BYTES = 32 << 20

imported: set[str] = set()


def reason(name: str) -> str:
    return f"it uses {name}, whose native CUDA code needs a real GPU"


def install() -> None:
    for name in _NEVER_SIMULATED:
        when_imported(name, lambda module: imported.add(module.__name__))
    when_imported("triton.runtime.jit", _refuse_launches)
    _guard_pointers()
    _guard_extensions()


def check_callers() -> None:
    """Refuse an operator that one of those packages runs, unless it is only being imported."""
    found = ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (package := _package(frame)) in imported:
            if frame.f_code.co_name == "<module>":
                return
            found = package
        frame = frame.f_back
    if found:
        raise card.refuse(reason(found))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _refuse_launches(jit: Any) -> None:
    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        while not hasattr(kernel, "__name__") and hasattr(kernel, "fn"):  # an autotuner
            kernel = kernel.fn
        name = getattr(kernel, "__name__", "")
        owner = str(getattr(kernel, "__module__", "")).partition(".")[0]
        origin = "" if owner in ("__main__", "triton") else f" from {owner}"
        raise card.refuse(reason(f"the Triton kernel {name}{origin}"))

    jit.KernelInterface.__getitem__ = lambda kernel, grid: functools.partial(launch, kernel)
    jit.JITFunction.run = launch


def _guard_pointers() -> None:
    """Pointers are harmless as identities, so only those on their way out of Python are refused."""
    tensor_class: Any = torch.Tensor
    data_ptr, export = tensor_class.data_ptr, tensor_class.__dlpack__

    def guarded_data_ptr(tensor: torch.Tensor) -> int:
        caller = sys._getframe(1)
        if (imported or _FOREIGN_CALLS.intersection(caller.f_code.co_names)) and is_virtual(tensor):
            check_callers()
            is_harmless = caller.f_globals.get("__name__") == _COPIES_FIRST
            if _FOREIGN_CALLS.intersection(caller.f_code.co_names) and not is_harmless:
                package = _package(caller)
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
