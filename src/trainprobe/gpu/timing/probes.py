"""The operators that `calibrate` times, and the corrections that make the model agree with them."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from trainprobe.gpu.timing.costs import Costs, scale_name
from trainprobe.gpu.timing.kernels import Setting
from trainprobe.gpu.timing.rates import fitted_constants
from trainprobe.gpu.timing.work import kernels_of
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu, OperatorTime

DTYPES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}
HEAD_SIZE = 64
_ROUNDS = 12
_SMALLEST_SCALE = 0.05  # where a probe beats its other terms alone, the scale would fall for ever


def probe_backend(precision: str) -> dict[str, bool]:
    tf32 = precision == "tf32"
    return {"matmul_tf32": tf32, "cudnn_tf32": tf32, "cudnn_benchmark": False}


def probe_operator(timing: OperatorTime, gpu: Gpu) -> Operator:
    """The call as the virtual GPU would record it. The calibrating task runs the real one."""

    def tensor(*shape: int) -> TensorSpec:
        stride = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        dtype = DTYPES[timing.precision]
        return TensorSpec(shape, stride, dtype, 4 if dtype == "float32" else 2)

    shape = timing.shape
    if timing.probe == "matmul":
        m, k, n = shape
        operands = {"self": tensor(m, k), "mat2": tensor(k, n)}
        return Operator("aten::mm", operands, (tensor(m, n),), ())
    if timing.probe == "convolution":
        batch, channels, side, window = shape
        x, weight = tensor(batch, channels, side, side), tensor(channels, channels, window, window)
        options: dict[str, Any] = {"stride": [1, 1], "dilation": [1, 1], "groups": 1}
        options |= {"input": x, "weight": weight, "bias": None, "transposed": False}
        return Operator("aten::convolution", options, (x,), ())
    if timing.probe == "attention":
        x = tensor(*shape, HEAD_SIZE)
        fused = "cudnn" if gpu.capability[0] in (9, 10) else "flash"
        kernel = fused if gpu.capability >= (8, 0) and x.itemsize == 2 else "efficient"
        name = f"aten::_scaled_dot_product_{kernel}_attention"
        return Operator(name, {"query": x, "key": x, "value": x}, (x,), ())
    x = tensor(*shape)
    if timing.probe == "upload":
        return Operator(
            "trainprobe::upload", {"bytes": shape[0] * x.itemsize, "waits": True}, (), ()
        )
    return Operator("aten::add", {"self": x, "other": x}, (x,), ())


@functools.lru_cache(maxsize=16)
def measured_scales(gpu: Gpu) -> Mapping[str, float]:
    """Empty for a card that was never calibrated. The terms interact, so this iterates."""
    scales: dict[str, float] = {}
    for _ in range(_ROUNDS if gpu.timings else 0):
        for name, timings in _by_scale(gpu).items():
            errors = [timing.seconds / probe_seconds(timing, gpu, scales) for timing in timings]
            scales[name] = max(scales.get(name, 1.0) * geometric_mean(errors), _SMALLEST_SCALE)
    return scales


def probe_seconds(timing: OperatorTime, gpu: Gpu, scales: Mapping[str, float]) -> float:
    costs = Costs(gpu, probe_backend(timing.precision), fitted_constants(), scales)
    cost = costs.of(probe_operator(timing, gpu))
    return cost.host if timing.probe == "launch" else cost.device


def _by_scale(gpu: Gpu) -> dict[str, list[OperatorTime]]:
    groups = defaultdict(list)
    for timing in gpu.timings:
        setting = Setting(gpu, probe_backend(timing.precision))
        name = {"add": "memory", "launch": "launch", "upload": "upload"}.get(timing.probe)
        name = name or scale_name(kernels_of(probe_operator(timing, gpu), setting)[0])
        groups[name].append(timing)
    return groups
