"""The time of a Triton launch, from the tensors that it is given and the products that it takes."""

from trainprobe.gpu.operators.layouts import count, inputs, size
from trainprobe.gpu.operators.registry import register
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    tensors, flops = [*inputs(call), *call.written], call.arguments["flops"]
    largest, moved = max(tensors, key=count), size(*tensors)
    if not flops:
        return [Kernel("elementwise.costly", moved, count(largest))]
    operand = min(
        (t for t in tensors if "float" in t.dtype), key=lambda t: t.itemsize, default=largest
    )
    unit = setting.unit(operand, "cudnn")  # like cuDNN, tl.dot uses TF32 unless it is told not to
    kind = "matrix_product.plain" if unit in ("fp32", "fp64") else "matrix_product.tensor"
    return [Kernel(kind, moved, count(largest), flops, unit, flops)]


register("triton::*", time=_time)
