"""DeepSpeed's fused optimizer, which passes over its lists as torch's own do."""

from trainprobe.gpu.operators.layouts import inputs, size
from trainprobe.gpu.operators.registry import register
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    return [Kernel("optimizer.foreach", size(*inputs(call), *call.written))]


register("deepspeed::*", time=_time)
