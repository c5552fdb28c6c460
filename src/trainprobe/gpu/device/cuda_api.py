"""torch.cuda, torch.accelerator and torch.backends, answered from the simulation."""

import functools
import importlib.metadata
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from trainprobe.gpu.compiler import graphs
from trainprobe.gpu.device import generators, streams
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Ledger
from trainprobe.gpu.operators.reductions import threads_per_multiprocessor

# What a CPU build claims to be: the versions that torch's default wheels ship with.
_CUDA_VERSION = "13.0"
_CUDNN_VERSION = 92400
_BUS_BITS = 384
_SILENT = (
    "init", "_lazy_init", "ipc_collect", "_sleep", "set_sync_debug_mode",
    "reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats", "_record_memory_history", "_dump_snapshot",
)  # fmt: skip
_SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")


def all_functions() -> dict[str, Any]:
    functions = _device_functions() | _memory_functions() | generators.functions()
    functions |= graphs.functions()
    functions |= dict.fromkeys(_SILENT, _nothing) | dict.fromkeys(_SENSORS, lambda device=None: 0)
    return functions


def install() -> None:
    functions = all_functions()
    # The other functions of these modules are built on the ones that are replaced.
    cuda: Any = torch.cuda
    for module in (cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs):
        for name, function in functions.items():
            if hasattr(module, name):
                setattr(module, name, function)
    cuda.default_generators = (card.generator,) * 64
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(cuda.nvtx, name, _nothing)
    cuda.profiler.start = cuda.profiler.stop = _nothing
    install_accelerator(functions)
    _install_backends()


def install_accelerator(functions: dict[str, Any]) -> None:
    accelerator: Any = torch.accelerator
    renamed = {
        "current_accelerator": lambda check_available=False: torch.device(card.kind),
        "current_device_index": functions["current_device"],
        "current_device_idx": functions["current_device"],
        "set_device_index": functions["set_device"],
        "set_device_idx": functions["set_device"],
        "device_index": functions["device"],
        "get_memory_info": functions["mem_get_info"],
        "empty_host_cache": _nothing,
    }
    for module in (accelerator, accelerator.memory):
        for name, function in (functions | renamed).items():
            if hasattr(module, name) and name != "get_device_capability":
                setattr(module, name, function)
    torch._C._get_accelerator = lambda check=False: torch.device(card.kind)
    streams.replace_generic_classes()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _index(device: Any) -> int:
    device = getattr(device, "idx", device)
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= card.visible():
        raise RuntimeError(f"CUDA error: invalid device ordinal (only {card.count} is simulated)")
    return (card.device.index or 0) if index is None or index < 0 else index


class _Device:
    def __init__(self, device: Any) -> None:
        self.idx = _index(device)
        card.has_chosen |= device is not None

    def __enter__(self) -> None:
        self._before = card.device
        if card.is_several:
            _set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        if card.is_several:
            _set_device(self._before)


def _set_device(device: Any) -> None:
    card.has_chosen = True
    chosen = torch.device(card.kind, _index(device))
    if card.is_several:  # an operator that is running stays on its inputs' card
        card.device = chosen
    else:
        card.check_index(chosen)


def _ledger(device: Any) -> Ledger:
    return card.ledgers[_index(device)] if card.is_several else card.ledger


def _properties(device: Any = None) -> SimpleNamespace:
    gpu = card.gpu
    _index(device)
    return SimpleNamespace(
        name=gpu.title,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=card.ledger.total,
        multi_processor_count=gpu.sm_count,
        L2_cache_size=gpu.l2_bytes or 0,
        # Catalogued as one figure. Programs multiply these two to get it back.
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=round((gpu.memory_bytes_per_second or 0) * 4 / _BUS_BITS / 1000),
        warp_size=32,
        max_threads_per_multi_processor=threads_per_multiprocessor(gpu),
        regs_per_multiprocessor=65536,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.title,
        uuid="00000000-0000-0000-0000-000000000000",
    )


def _device_functions() -> dict[str, Any]:
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: any(ledger.configured for ledger in card.ledgers),
        "_is_in_bad_fork": lambda: False,
        "_lazy_call": lambda function, **options: None,
        "device_count": card.visible,
        "current_device": lambda: card.device.index,
        "set_device": _set_device,
        "device": _Device,
        "device_of": lambda tensor: _Device(tensor.device if tensor.is_cuda else None),
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_{}{}".format(*card.gpu.capability)],
        "can_device_access_peer": lambda device, peer: True,
        "_check_bf16_tensor_supported": lambda device: True,
        "synchronize": lambda device=None: card.synchronize(),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.use,
        "StreamContext": streams.use,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
    }


def _figure(name: str) -> Callable[..., int]:
    return lambda device=None: getattr(_ledger(device).allocator, name)


def _allocated(device: Any = None) -> int:
    card.ledger.refresh()
    return _ledger(device).allocator.allocated + card.ledger.owed


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    if card.ledger.allocator.capacity is not None:  # an uncapped run has no limits at all
        _ledger(device).allocator.limit = int(fraction * card.ledger.total)


def _configure(env: str) -> None:
    for ledger in card.ledgers:
        ledger.configure()
        ledger.allocator.config = ledger.allocator.config.updated(env)


def _empty_cache() -> None:
    for ledger in card.ledgers:
        ledger.allocator.empty_cache()


def _nested_stats(device: Any = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in _ledger(device).allocator.stats().items():
        *path, last = key.split(".")
        functools.reduce(lambda level, name: level.setdefault(name, {}), path, nested)[last] = value
    return nested


def _memory_functions() -> dict[str, Any]:
    def limit() -> int:
        return card.ledger.allocator.limit or card.ledger.total

    return {
        "memory_allocated": _allocated,
        "memory_reserved": _figure("reserved"),
        "max_memory_allocated": _figure("peak_allocated"),
        "max_memory_reserved": _figure("peak_reserved"),
        "memory_stats": lambda device=None: _ledger(device).allocator.stats(),
        "memory_stats_as_nested_dict": _nested_stats,
        "memory_snapshot": lambda *args, **kwargs: card.ledger.allocator.segments(),
        "host_memory_stats_as_nested_dict": dict,
        "reset_peak_memory_stats": lambda device=None: _ledger(device).allocator.reset_peaks(),
        "empty_cache": _empty_cache,
        "mem_get_info": lambda device=None: (_ledger(device).free_bytes(), card.ledger.total),
        "device_memory_used": lambda device=None: card.ledger.total - _ledger(device).free_bytes(),
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda device=None: limit() / card.ledger.total,
        "get_allocator_backend": lambda: "native",
        "_set_allocator_settings": _configure,
        "list_gpu_processes": lambda device=None: "a simulated GPU has no processes",
    }


@functools.cache
def _cudnn_version() -> int:
    """Of the cuDNN that came with this torch, if one did."""
    try:
        name = f"nvidia-cudnn-cu{str(torch.version.cuda).partition('.')[0]}"
        major, minor, patch = map(int, importlib.metadata.version(name).split(".")[:3])
    except importlib.metadata.PackageNotFoundError:
        return _CUDNN_VERSION
    return major * 10000 + minor * 100 + patch


def _install_backends() -> None:
    if torch.version.cuda is None:
        torch.version.cuda = _CUDA_VERSION
    torch.version.hip = None
    backends: Any = torch.backends
    backends.cuda.is_built = lambda: True
    backends.cudnn.is_available = lambda: True
    backends.cudnn.version = _cudnn_version
    backends.mps.is_available = torch.mps.is_available = lambda: False
    torch.xpu.is_available = lambda: False
    torch._C._accelerator_setAllocatorSettings = _configure
