"""Turns this process's torch into one with a GPU. There is no way back."""

import torch

from trainprobe.gpu.device import (
    attention,
    autocast,
    backend,
    checkpoints,
    composites,
    cuda_api,
    disguise,
    distributed,
    engine,
    generators,
    hollow,
    kernels,
    mps_api,
    native,
    recurrent,
    sparse,
    storages,
    tooling,
)
from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins import (
    bitsandbytes,
    deepspeed,
    device_map,
    flash_attn,
    float8,
    hub_kernels,
    triton,
)
from trainprobe.records.gpu import Gpu

# Read before the disguise replaces them: the architectures that this build has kernels for.
BUILD_ARCHITECTURES: list[str] = (
    (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split() if not torch.version.hip else []
)

_installed = False


def install(gpu: Gpu, memory: int | None = None, capped: bool = True, real: bool = False) -> None:
    """Install the patches once, and start with an empty card."""
    global _installed
    card.reset(gpu, memory or gpu.memory_bytes, capped, real)
    if _installed:
        return
    _installed = True
    backend.register(card.kind)
    for part in (kernels, composites, attention, recurrent, autocast, engine):
        part.install()
    for part in (disguise, storages, hollow, checkpoints, generators, native):
        part.install()
    (mps_api if card.kind == "mps" else cuda_api).install()
    distributed.install()
    for part in (sparse, tooling):
        part.install()
    for library in (triton, bitsandbytes, flash_attn, hub_kernels, deepspeed, float8, device_map):
        library.install()
