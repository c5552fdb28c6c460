"""The kernels that Inductor generates, which read and write each of their operands once."""

from trainprobe.gpu.operators.registry import register
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _fused(call: Operator, setting: Setting) -> list[Kernel]:
    kind = "reduction.inner" if call.arguments["reduces"] else "elementwise.costly"
    return [Kernel(kind, call.arguments["bytes"], call.arguments["elements"])]


register("trainprobe::fused", time=_fused)
