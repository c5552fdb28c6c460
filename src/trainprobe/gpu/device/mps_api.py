"""torch.mps and torch.backends.mps, for a virtual GPU that answers to "mps"."""

import platform
from typing import Any

import torch

from trainprobe.gpu.device import cuda_api, generators, streams
from trainprobe.gpu.device.card import card


def install() -> None:
    random = generators.functions()
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "_is_in_bad_fork": lambda: False,
        "synchronize": card.synchronize,
        "empty_cache": lambda: card.ledger.allocator.empty_cache(),
        "current_allocated_memory": lambda: card.ledger.allocator.allocated,
        "driver_allocated_memory": lambda: card.ledger.allocator.reserved,
        "recommended_max_memory": lambda: card.ledger.total,
        "set_per_process_memory_fraction": lambda fraction: None,
        "Event": streams.Event,
    }
    for name in ("manual_seed", "seed", "get_rng_state", "set_rng_state"):
        functions[name] = random[name]
    for name, function in functions.items():
        setattr(torch.mps, name, function)
    backend: Any = torch.backends.mps
    backend.is_available = backend.is_built = lambda: True
    backend.is_macos_or_newer = lambda major, minor: True
    backend.is_macos13_or_newer = lambda minor=0: True
    backend.get_name = lambda: "Apple GPU"
    platform.processor = lambda: "arm"  # Lightning asks this before it believes in mps
    cuda_api.install_accelerator(cuda_api.all_functions())
