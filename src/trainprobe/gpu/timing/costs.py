"""What one operator costs the device and the host."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.gpu.operators.layouts import inputs
from trainprobe.gpu.operators.registry import rules_for
from trainprobe.gpu.timing import rates
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.gpu.timing.work import kernels_of
from trainprobe.records.activity import Operator
from trainprobe.records.gpu import Gpu

GRAPHED = "in a CUDA graph"  # among a call's arguments: the host does not launch it
_TRANSFERS = ("trainprobe::upload", "trainprobe::download")
_LIBRARY_KINDS = ("matrix_product", "attention", "normalisation.batch", "recurrent")
# Shares of the link's peak. A blocking copy is taken to go through pageable memory.
_PINNED_SHARE, _PAGEABLE_SHARE, _FASTEST_PAGEABLE = 0.8, 0.4, 12e9


class Cost(NamedTuple):
    kind: str
    device: float  # seconds
    host: float
    flops: float = 0.0
    arithmetic: float = 0.0  # the part of `device` spent in kernels that arithmetic bounds
    waits: bool = False  # the host stands still until the device has finished it


class Costs:
    """Costs on one card. `scales` correct the model by what was measured on that very card."""

    def __init__(
        self,
        gpu: Gpu,
        backend: Mapping[str, bool],
        constants: Mapping[str, float],
        scales: Mapping[str, float],
    ) -> None:
        self._setting, self._constants, self._scales = Setting(gpu, backend), constants, scales
        self._factors: dict[tuple[str, str], list[float]] = {}

    def of(self, call: Operator) -> Cost:
        cost = self._alone(call)
        return cost._replace(host=0.0) if GRAPHED in call.arguments else cost

    def _alone(self, call: Operator) -> Cost:
        if call.name in _TRANSFERS:
            return self._transfer(call.arguments["bytes"], call.arguments["waits"])
        kernels = kernels_of(call, self._setting)
        times = [self._kernel(kernel) for kernel in kernels]
        main = max(kernels, key=lambda kernel: (kernel.useful_flops, kernel.bytes))
        return Cost(
            main.kind.partition(".")[0].replace("_", " "),
            sum(seconds for seconds, _ in times),
            self._host(host_work(call, kernels, self._setting.gpu)),
            sum(kernel.useful_flops for kernel in kernels),
            sum(seconds for seconds, by_arithmetic in times if by_arithmetic),
            rules_for(call.name).waits,
        )

    def _kernel(self, kernel: Kernel) -> tuple[float, bool]:
        """Its seconds, and whether arithmetic is what bounds it."""
        terms = zip(rates.peak_seconds(kernel, self._setting.gpu), self._slow(kernel), strict=True)
        flops, elements, memory = (seconds * factor for seconds, factor in terms)
        arithmetic = (flops + elements) * self._scales.get(scale_name(kernel), 1.0)
        memory *= self._scales.get("memory", 1.0)
        start = kernel.launches * self._constants["device.start"]
        return start + rates.overlap(arithmetic, memory), arithmetic > memory and flops > 0

    def _slow(self, kernel: Kernel) -> list[float]:
        """How many times slower than the peak each term is."""
        key, (gpu, backend) = (kernel.kind, kernel.unit), self._setting
        if key not in self._factors:
            self._factors[key] = [
                math.prod(self._constants[name] ** power for name, power in term.items())
                for term in rates.powers(*key, gpu, backend.get("cudnn_benchmark", False))
            ]
        return self._factors[key]

    def _host(self, work: Mapping[str, float]) -> float:
        seconds = sum(self._constants[name] * amount for name, amount in work.items())
        return seconds * self._scales.get("launch", 1.0)

    def _transfer(self, nbytes: int, waits: bool) -> Cost:
        peak = self._setting.gpu.pcie_bytes_per_second or rates.PCIE_3
        rate = min(peak * _PAGEABLE_SHARE, _FASTEST_PAGEABLE) if waits else peak * _PINNED_SHARE
        seconds = nbytes / rate * self._scales.get("upload", 1.0)
        seconds += self._constants["device.start"] * (4 if waits else 1)
        return Cost("transfer", seconds, self._host({"host.operator": 1}), waits=waits)


def scale_name(kernel: Kernel) -> str:
    """The measured scale that applies to the kernel's arithmetic."""
    family = kernel.kind.partition(".")[0]
    if not kernel.flops:
        return "elements"
    probe = next((name for name in ("convolution", "attention") if name in family), "matmul")
    return f"{probe} {kernel.unit}"


def host_work(call: Operator, kernels: list[Kernel], gpu: Gpu) -> dict[str, float]:
    """How many of each host constant the call takes. Python and autograd are inside them."""
    kinds = [kernel.kind for kernel in kernels]
    return {
        "host.operator": 1,
        "host.older_machine": gpu.capability < (8, 0),  # cards sit beside CPUs of their own age
        "host.library": any(kind.startswith(_LIBRARY_KINDS) for kind in kinds),
        "host.convolution": sum("convolution." in kind for kind in kinds),
        "host.launch": sum(kernel.launches for kernel in kernels) - 1,
        "host.listed_tensor": len(inputs(call)) + len(call.outputs) if "foreach" in kinds[0] else 0,
    }
