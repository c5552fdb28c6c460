"""The device that is being timed: its name, and which modes it has."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from trainprobe.records.modes import Mode, parse_modes

# Instructions that multiply 16-bit floats, as cpuinfo and Linux name them.
_CPU_FEATURES = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "fp16_arith", "asimdhp"},
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def steady_heap() -> None:
    """Stop glibc from handing freed tensors back to the kernel between calls.

    Whether it does depends on the heap's history, and the page faults can double a small
    layer's time in one process and not in the next.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # where its own adjustment ends
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def describe(kind: str, simulated: bool) -> dict[str, str]:
    """What two results must share for their times to compare."""
    facts = {"torch": str(torch.__version__)}
    if simulated:
        return facts
    facts["cpu"] = facts["device"] = _cpu_name()
    if kind == "cpu":
        facts["threads"] = str(torch.get_num_threads())
    elif kind == "mps":
        facts["device"] += " (MPS)"
    else:
        facts["device"] = getattr(torch, kind).get_device_name()
    if kind == "cuda":
        facts["cuda"] = str(torch.version.hip or torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
    return facts


def default_modes(kind: str, convolves: bool, narrow: str | None) -> tuple[Mode, ...]:
    """`narrow` is the 16-bit type that the weights came in, if any."""
    names = ["fp32"]
    if kind == "cuda":
        names += ["fp32+autotune", "default", "tf32"] if convolves else ["tf32"]
    names += ["bf16"] if kind == "cpu" else ["fp16", "bf16"]
    names += [f"{narrow}-true"] if narrow else []
    if convolves and kind != "mps":
        names += ["channels-last", "fp16+channels-last", "bf16+channels-last"]
    if kind == "cpu":
        threads = torch.get_num_threads()
        names = [name for name in names if not name.startswith("fp16+")]
        names += [f"threads={n}" for n in sorted({1, threads // 2}) if 0 < n < threads]
    return parse_modes(names)


def lacks(mode: Mode, kind: str) -> str:
    """Why the device cannot run the mode, if it cannot."""
    if kind != "cuda" and (mode.autotune or mode.precision in ("default", "tf32")):
        return f"TF32 and cuDNN's autotuning are CUDA's, and this device is {kind}."
    if kind != "cpu" and mode.threads is not None:
        return "Thread counts apply to the CPU."
    if mode.precision == "tf32" and not _has_tf32():
        return f"The {torch.cuda.get_device_name()} has no TF32."
    if kind == "mps" and mode.narrow == "bf16" and not torch.backends.mps.is_macos_or_newer(14, 0):
        return "bf16 on MPS needs macOS 14."
    return ""


def emulates(mode: Mode, kind: str) -> bool:
    """Decided from the hardware, since is_bf16_supported() counts emulation as support."""
    if mode.narrow is None:
        return False
    if kind == "cpu":
        features = _cpu_features()
        return bool(features) and not features & _CPU_FEATURES[mode.narrow]
    if kind == "mps":
        return mode.narrow == "bf16" and "Apple M1" in _cpu_name()
    if kind != "cuda" or torch.version.hip:
        return False
    capability = torch.cuda.get_device_capability()
    return capability < (8, 0) if mode.narrow == "bf16" else capability in ((6, 1), (5, 2), (5, 0))


def _has_tf32() -> bool:
    if torch.version.hip:
        return torch.cuda.get_device_properties().gcnArchName.startswith(("gfx94", "gfx95"))
    return torch.cuda.get_device_capability() >= (8, 0)


def _cpu_features() -> set[str]:
    """Empty if there is no way to tell."""
    if capabilities := getattr(torch.cpu, "get_capabilities", None):
        return {name for name, present in capabilities().items() if present}
    return set(_cpuinfo("flags|Features").split())


def _cpu_name() -> str:
    name = _cpuinfo("model name")
    if sys.platform == "darwin":
        with suppress(OSError):
            ask = ["sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    return name or os.environ.get("PROCESSOR_IDENTIFIER") or platform.machine()


def _cpuinfo(key: str) -> str:
    with suppress(OSError):
        if match := re.search(rf"^(?:{key})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1].strip()
    return ""
