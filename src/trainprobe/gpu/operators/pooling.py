"""Pooling and resampling."""

import math

from trainprobe.gpu.operators.layouts import count, inputs, is_channels_last, result_of, size
from trainprobe.gpu.operators.registry import aten, register
from trainprobe.gpu.operators.scratch import Scratch, copies_of
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _scratch(call: Operator) -> Scratch:
    """Pooling and upsampling want their operands dense, in the layout of the result."""
    names, last = ("self", "grad_output"), is_channels_last(result_of(call))
    return Scratch(workspaces=copies_of(call, *names, channels_last=last))


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    result = result_of(call)
    if "backward" in call.name:
        moved = size(*inputs(call), result) - size(call.arguments.get("self") or result)
        return [Kernel("pooling.backward", moved + size(result), count(result))]
    moved = size(*inputs(call), *call.outputs)
    extent = call.arguments.get("kernel_size") or [2]
    taps = math.prod(extent) if len(extent) > 1 else extent[0] ** 2
    return [Kernel("pooling.forward", moved, count(result) * (taps + 4))]


_COPYING = """
    max_pool2d_with_indices* max_pool3d_with_indices* avg_pool2d* avg_pool3d*
    upsample_nearest2d* _upsample_nearest_exact2d* upsample_nearest3d*
    upsample_bilinear2d_backward upsample_bicubic2d_backward
"""
register(aten("*max_pool* *avg_pool* upsample_* _upsample_*"), time=_time)
register(aten(_COPYING), scratch=_scratch)
