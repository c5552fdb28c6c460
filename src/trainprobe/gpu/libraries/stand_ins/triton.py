"""Triton's launches. Autotuners and heuristics run as they are, down to the compiled kernel."""

import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

import torch

from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.launches import launch
from trainprobe.gpu.libraries.stand_ins.triton_source import effects
from trainprobe.gpu.nested import each, leaves
from trainprobe.when_imported import when_imported

_ESTIMATE = (
    "Triton kernels were not run. Their results are guessed, and their time is an estimate from "
    "the sizes of their tensors and their matrix products."
)
_FLUSH_BYTES = 256 << 20  # that do_bench takes, to empty the cache between timings
_WITH_OTHER_PATHS = ("trl", "torchao", "fla", "deepspeed")
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}  # others have 99

_flops: dict[Any, float] = {}


def install() -> None:
    if card.kind == "cuda":
        when_imported("triton", _patch)


def absence() -> list[str]:
    """A warning if libraries that prefer Triton had to do without it here."""
    names = [name for name in _WITH_OTHER_PATHS if name in sys.modules]
    if not names or sys.modules.get("triton") or importlib.util.find_spec("triton"):
        return []
    return [
        f"Triton is not installed here, so {' and '.join(names)} took plain operators where the "
        "GPU would run fused kernels, and the memory and time may differ. Ask again on Linux."
    ]


def _patch(triton: Any) -> None:
    triton.runtime.jit.JITFunction.run = _run
    triton.runtime.driver.set_active(_Driver(triton))
    triton.runtime.Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
    triton.runtime.Autotuner._bench = _bench


def _bench(autotuner: Any, *args: Any, **kwargs: Any) -> list[float]:
    """Every configuration is as fast as the first, but timing one takes memory."""
    torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=card.device)
    return [1.0, 1.0, 1.0]


class _Driver:
    def __init__(self, triton: Any) -> None:
        self._triton, self.utils = triton, self

    def get_current_target(self) -> Any:
        major, minor = card.gpu.capability
        return self._triton.backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self) -> int:
        return card.device.index

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return card.device

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return _bench

    def get_device_properties(self, device: Any) -> dict[str, int]:
        known: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": _SHARED_KIB.get(card.gpu.capability, 99) << 10,
            "max_num_regs": known.regs_per_multiprocessor,
            "multiprocessor_count": known.multi_processor_count,
            "warpSize": known.warp_size,
            "mem_clock_rate": known.memory_clock_rate,
            "mem_bus_width": known.memory_bus_width,
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise card.refuse(f"it asks Triton's driver for {name}, which needs a real GPU")


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    if warmup:
        raise card.refuse(f"it inspects the compiled code of the Triton kernel {_title(kernel)}")
    bound = kernel.signature.bind(*args, **{k: kwargs[k] for k in kernel.arg_names if k in kwargs})
    bound.apply_defaults()
    named = dict(bound.arguments)
    sizes = (*map(int, grid(named) if callable(grid) else grid), 1, 1)[:3]
    does = effects(kernel)
    read, written = (_tensors(named, names) for names in (does.read, does.written))
    if any(tensor.is_cpu and not tensor.is_pinned() for tensor in (*read, *written)):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    if 0 not in sizes and (read or written):
        flops = _count(kernel, sizes, named) if does.multiplies else 0.0
        launch(f"triton::{kernel.__name__}", read, [] if card.real else written, flops=flops)
        if card.real:
            _compute(kernel, sizes, named, written)
        else:
            card.assume(_ESTIMATE)
    return SimpleNamespace(name=kernel.__name__)


def _tensors(named: dict[str, Any], names: frozenset[str]) -> list[torch.Tensor]:
    """Descriptors and reinterpreted tensors hold theirs as `base`."""
    given = [getattr(value, "base", value) for name, value in named.items() if name in names]
    return leaves(torch.Tensor, given)


def _count(kernel: Any, grid: tuple[int, ...], named: dict[str, Any]) -> float:
    from trainprobe.gpu.libraries.stand_ins import triton_interpreter

    key = kernel, grid, repr(each(torch.Tensor, lambda t: (t.shape, t.dtype), named))
    if key not in _flops:
        try:
            _flops[key] = triton_interpreter.flops(kernel, grid, named)
        except Exception:  # the interpreter knows only part of the language
            _flops[key] = 0.0
    if not _flops[key]:
        card.assume(f"The time leaves out the products of the Triton kernel {_title(kernel)}.")
    return _flops[key]


def _compute(kernel: Any, grid: tuple[int, ...], named: dict[str, Any], written: Any) -> None:
    from trainprobe.gpu.libraries.stand_ins import triton_interpreter

    try:
        triton_interpreter.compute(kernel, grid, named, written)
    except Exception as error:
        reason = f"the Triton kernel {_title(kernel)} cannot give real values on the CPU"
        raise card.refuse(reason) from error


def _title(kernel: Any) -> str:
    owner = str(kernel.__module__).partition(".")[0]
    return kernel.__name__ + ("" if owner == "__main__" else f" from {owner}")
