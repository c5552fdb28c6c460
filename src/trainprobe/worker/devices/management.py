"""Programs that ask nvidia-smi or NVML about their card are told of the simulated one."""

import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.when_imported import when_imported
from trainprobe.worker.devices import smi

_DRIVER = "580.65.06"


def serve(scratch: Path) -> None:
    when_imported("pynvml", _answer_nvml)
    if os.name != "posix":
        return
    folder = Path(tempfile.mkdtemp(prefix="tools-", dir=scratch))
    state, tool = folder / "cards.json", folder / "nvidia-smi"
    command = shlex.join([sys.executable, "-I", "-S", smi.__file__, str(state)])
    tool.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    tool.chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])

    def refresh() -> None:
        state.write_text(json.dumps([_facts(index) for index in range(card.count)]))

    def refreshing(start: Any) -> Any:
        @functools.wraps(start)
        def function(*args: Any, **kwargs: Any) -> Any:
            lines = [
                each for each in (*args, kwargs.get("args")) if isinstance(each, str | Sequence)
            ]
            if "nvidia-smi" in str(lines):
                refresh()
            return start(*args, **kwargs)

        return function

    refresh()
    os.system = refreshing(os.system)
    subprocess.Popen.__init__ = refreshing(subprocess.Popen.__init__)  # type: ignore[method-assign]


def _memory(index: int) -> SimpleNamespace:
    ledger = card.ledger_of(index)
    free = ledger.free_bytes() if ledger.configured else ledger.total  # no context yet
    return SimpleNamespace(total=ledger.total, free=free, used=ledger.total - free, reserved=0)


def _facts(index: int) -> dict[str, Any]:
    memory = {f"memory.{name}": size >> 20 for name, size in vars(_memory(index)).items()}
    return memory | {
        "index": index,
        "count": card.count,
        "name": card.gpu.title,
        "uuid": f"GPU-00000000-0000-0000-0000-{index:012}",
        "compute_cap": "{}.{}".format(*card.gpu.capability),
        "driver_version": _DRIVER,
        "power.limit": card.gpu.power_watts,
        **dict.fromkeys(["utilization.gpu", "utilization.memory", "temperature.gpu"], 0),
    }


def _answer_nvml(nvml: ModuleType) -> None:
    """A handle is the card's index and one. Other questions get NVML's "not supported"."""

    def unsupported(name: str) -> Any:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    vars(nvml).update(
        dict.fromkeys(["nvmlInit", "nvmlInitWithFlags", "nvmlShutdown"], lambda *flags: None),
        _nvmlGetFunctionPointer=unsupported,
        nvmlSystemGetDriverVersion=lambda: _DRIVER,
        nvmlDeviceGetCount=lambda: card.count,
        nvmlDeviceGetHandleByIndex=lambda index: index + 1,
        nvmlDeviceGetIndex=lambda handle: handle - 1,
        nvmlDeviceGetName=lambda handle: card.gpu.title,
        nvmlDeviceGetUUID=lambda handle: _facts(handle - 1)["uuid"],
        nvmlDeviceGetCudaComputeCapability=lambda handle: card.gpu.capability,
        nvmlDeviceGetMemoryInfo=lambda handle, version=None: _memory(handle - 1),
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=0, memory=0),
        nvmlDeviceGetTemperature=lambda handle, sensor: 0,
        nvmlDeviceGetPowerUsage=lambda handle: 0,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [],
    )
