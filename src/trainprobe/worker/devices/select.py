"""Choosing the device of a trial."""

import importlib
import os
from typing import Any
from unittest import mock

import torch

from trainprobe.errors import UsageError
from trainprobe.records.trial import Trial
from trainprobe.worker.devices.accelerator import Accelerator
from trainprobe.worker.devices.base import Device
from trainprobe.worker.devices.host import Cpu, Mps
from trainprobe.worker.launch.forking import start_as_on_linux

_UNCHECKED = {
    "rocm": "No measurement has checked AMD's cards. The kernels and workspaces are those of "
    "CUDA, and the program sees a CUDA build of torch.",
    "mps": "No measurement has checked Apple's GPUs. The allocator and the kernels are those of "
    "CUDA, and the capacity is the share of the Mac's memory that Metal advises: two thirds, or "
    "three quarters from 36 GB. Beyond it a Mac swaps before it fails.",
}


def prepare(trial: Trial[Any]) -> None:
    """Get this process ready for trials on the trial's kind of device. Runs no operator."""
    # Every optimizer imports the compiler, whose tables must be built before torch is patched.
    importlib.import_module("torch._dynamo")
    if trial.gpu is not None:
        from trainprobe.gpu.device.card import card
        from trainprobe.gpu.device.install import install

        if card.kind != trial.disguise:
            card.kind, card.device = trial.disguise, torch.device(trial.disguise, 0)
        install(trial.gpu, trial.memory_bytes, trial.capped, trial.values == "real")


def open_device(trial: Trial[Any], track: bool = True) -> Device:
    """The trial's device, with nothing on it. `track` False spares timed runs the counting."""
    if trial.device is None:
        from trainprobe.worker.devices.simulated import Simulated

        prepare(trial)
        _disclose(trial)
        return Simulated(trial.world, trial.card)
    kind = trial.device.partition(":")[0]
    if kind == "cpu":
        torch.backends.mps.is_available = torch.mps.is_available = lambda: False  # type: ignore[assignment]
        return Cpu(trial.memory_bytes, track)
    if not _is_available(kind):
        raise UsageError(
            f"torch finds no {trial.device} device on this machine. "
            "Simulate a GPU with --gpu, or measure with --device cpu."
        )
    if kind == "mps":
        return Mps(trial.memory_bytes, track)
    return Accelerator(kind, trial.memory_bytes, trial.world.local_rank if trial.world else 0)


def _disclose(trial: Trial[Any]) -> None:
    from trainprobe.gpu.device.card import card
    from trainprobe.gpu.device.install import BUILD_ARCHITECTURES

    if card.gpu.platform != "cuda":
        card.assume(_UNCHECKED[card.gpu.platform])
        BUILD_ARCHITECTURES.clear()  # the target has another build of torch
    for text in start_as_on_linux() if trial.disguise == "cuda" else []:
        card.assume(text)


def _is_available(kind: str) -> bool:
    """Without starting CUDA, so that the program can still choose among the cards."""
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        return bool(getattr(torch, kind).is_available())
