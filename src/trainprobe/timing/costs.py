"""What one operator costs the device and the host."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.data.activity import Operator, TensorSpec
from trainprobe.data.gpu import Gpu


class Cost(NamedTuple):
    kind: str
    device: float  # seconds
    host: float
    flops: float = 0.0
    arithmetic: float = 0.0  # the part of `device` spent in kernels that arithmetic bounds
    waits: bool = False  # the host stands still until the device has finished it


def has_rates(gpu: Gpu) -> bool:
    return bool(gpu.fp32_tflops and gpu.memory_bytes_per_second)


def cost(call: Operator, gpu: Gpu, backend: Mapping[str, bool]) -> Cost:
    a, name = call.arguments, call.name.partition("::")[2]
    if name in ("upload", "download"):
        return Cost("transfer", a["bytes"] / 1e10, 1e-5, waits=a["waits"])
    given = [v for value in a.values() for v in (value if isinstance(value, list) else [value])]
    tensors = [t for t in (*given, *call.outputs, *call.written) if isinstance(t, TensorSpec)]
    moved = sum(math.prod(t.shape) * t.itemsize for t in tensors)
    memory, flops, kind = moved / (0.8 * (gpu.memory_bytes_per_second or 1)), 0.0, "elementwise"
    if name in ("mm", "addmm", "bmm"):
        flops, kind = 2 * math.prod(tensors[-1].shape) * tensors[-2].shape[-2], "matrix product"
    elif name.startswith("convolution"):
        output = a.get("grad_output") or call.outputs[0]
        flops = 2 * math.prod(output.shape) * math.prod(a["weight"].shape[1:])
        flops, kind = flops * (2 if "backward" in name else 1), "convolution"
    narrow = tensors and tensors[0].itemsize == 2
    compute = flops / (0.6e12 * ((narrow and gpu.fp16_tflops) or gpu.fp32_tflops or 1))
    return Cost(kind, max(compute, memory) + 2e-6, 1e-5, flops, compute * (compute > memory))
