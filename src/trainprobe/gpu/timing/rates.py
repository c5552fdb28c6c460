"""From a kernel's work to seconds: each term at the card's peak, times a few fitted constants."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainprobe.gpu.timing.kernels import Kernel
from trainprobe.records.gpu import Gpu
from trainprobe.userfiles import read_toml

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")
PCIE_3 = 15.75e9  # bytes per second, for a card whose file gives no link
SHARPNESS = 2.5  # of the corner where arithmetic takes over from memory; infinity is a roofline
_SAVED_BY_L2 = 0.65  # of the time to move data that fits in it
_STEEPEST = 1.2  # halvings of the power; no measured board is shorter of it than that

Powers = dict[str, float]  # constants, each with the power that it is raised to


class Architecture(NamedTuple):
    name: str
    since: tuple[int, int]  # compute capability
    lanes: int  # fp32 units in a multiprocessor
    fp64_share: float
    watts_per_tflop: float  # of fp32 peak, on the boards that hold their boost clock
    halved_below: float = 0  # fp16 over fp32 peak; GeForce cards accumulate at half rate


ARCHITECTURES = (
    Architecture("pascal", (0, 0), 64, 1 / 2, 22.0),
    Architecture("pascal", (6, 1), 128, 1 / 32, 22.0),
    Architecture("volta", (7, 0), 64, 1 / 2, 18.0),
    Architecture("turing", (7, 5), 64, 1 / 32, 18.0, 6),
    Architecture("ampere", (8, 0), 64, 1, 14.0),
    Architecture("ampere_rtx", (8, 6), 128, 1 / 64, 9.8, 3),
    Architecture("ada", (8, 9), 128, 1 / 64, 5.4, 3),
    Architecture("hopper", (9, 0), 128, 1, 10.4),
    Architecture("blackwell", (10, 0), 128, 1 / 2, 10.4),
    Architecture("blackwell_rtx", (12, 0), 128, 1 / 64, 4.8, 3),
)


def has_rates(gpu: Gpu) -> bool:
    return bool(gpu.fp32_tflops and gpu.memory_bytes_per_second)


def architecture(gpu: Gpu) -> Architecture:
    return [each for each in ARCHITECTURES if each.since <= gpu.capability][-1]


@functools.cache
def fitted_constants() -> dict[str, float]:
    """By names such as "softmax.long.bytes", "turing.tensor" and "host.operator"."""
    return _flatten(read_toml(CONSTANTS_FILE))


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    flat: dict[str, float] = {}
    for key, value in table.items():
        nested = isinstance(value, dict)
        flat |= _flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def peak_seconds(kernel: Kernel, gpu: Gpu) -> tuple[float, float, float]:
    """The kernel's flops, elements and bytes, each at the rate on the datasheet."""
    assert gpu.fp32_tflops and gpu.memory_bytes_per_second
    design = architecture(gpu)
    tflops = {
        "fp64": gpu.fp32_tflops * design.fp64_share,
        "tf32": gpu.tf32_tflops,
        "fp16": gpu.fp16_tflops,
        "bf16": gpu.bf16_tflops,
        "fp8": 2 * (gpu.fp16_tflops or 0),
        "int8": (4 if _is_halved(gpu) else 2) * (gpu.fp16_tflops or 0),  # integers are not halved
    }.get(kernel.unit) or gpu.fp32_tflops
    instructions = gpu.fp32_tflops * 1e12 / 2 * 64 / design.lanes  # 64 lanes do integer work
    cached = 1 / (1 + (2 * kernel.bytes / gpu.l2_bytes) ** 2) if gpu.l2_bytes else 0.0
    return (
        kernel.flops / (tflops * 1e12),
        kernel.elements / instructions,
        kernel.bytes * (1 - _SAVED_BY_L2 * cached) / gpu.memory_bytes_per_second,
    )


def powers(kind: str, unit: str, gpu: Gpu, autotuned: bool) -> tuple[Powers, Powers, Powers]:
    """The constants that multiply each of the three terms."""
    name, starved = architecture(gpu).name, _starvation(gpu)
    engine = "plain" if unit in ("fp32", "fp64") else "tensor"
    flops = {f"{kind}.flops": 1.0, f"{name}.{engine}": 1.0, f"device.throttled_{engine}": starved}
    elements = {f"{kind}.elements": 1.0, f"{name}.elements": 1.0, "device.throttled": starved}
    if engine == "tensor":  # at half rate, tensor cores are easy to keep busy
        flops["device.half_rate"] = float(_is_halved(gpu) and unit != "int8")
    if "convolution" in kind:
        flops |= {f"{name}.convolution": 1.0, "device.untuned": float(not autotuned)}
    moved = {f"{kind}.bytes": 1.0, f"{name}.memory": 1.0, "device.throttled_memory": starved}
    return flops, elements, moved


def _is_halved(gpu: Gpu) -> bool:
    return (gpu.fp16_tflops or math.inf) / (gpu.fp32_tflops or 1) < architecture(gpu).halved_below


def _starvation(gpu: Gpu) -> float:
    """0 for a board that holds its boost clock, and 1 for one with half the power for that.

    A small shortfall costs little, because the voltage falls too. Past the lowest voltage, the
    speed falls with the power.
    """
    if not (gpu.power_watts and gpu.fp32_tflops):
        return 0.0
    wanted = architecture(gpu).watts_per_tflop * gpu.fp32_tflops
    halvings = max(math.log2(wanted / gpu.power_watts), 0)
    return halvings**2 if halvings < _STEEPEST else _STEEPEST**2 + halvings - _STEEPEST


def overlap(arithmetic: Any, memory: Any) -> Any:
    """The longer of the two, and somewhat more when they are close. Takes arrays too."""
    return (arithmetic**SHARPNESS + memory**SHARPNESS) ** (1 / SHARPNESS)
