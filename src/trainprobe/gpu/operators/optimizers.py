"""The operators on lists of tensors that optimizers and GradScaler run."""

import math
from typing import Any

from trainprobe.gpu.operators.layouts import inputs, size
from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.tensors import torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator

_TENSORS_IN_A_LAUNCH = 48


def _shape(a: Arguments) -> Any:
    lists = [v for v in a.values() if isinstance(v, list) and isinstance(v[0], torch.Tensor)]
    alike = len(set(map(len, lists))) == 1 and all(
        x.is_floating_point() and (x.shape, x.dtype) == (y.shape, y.dtype)
        for other in lists
        for x, y in zip(lists[0], other, strict=True)
    )
    if not alike:
        return NotImplemented
    return [x.new_empty_strided(x.shape, x.stride()) for x in lists[0]]


def _norm_shape(a: Arguments) -> Any:
    return [x.new_empty((), dtype=a.get("dtype") or x.real.dtype) for x in a["self"]]


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    lists = [value for value in call.arguments.values() if isinstance(value, list)]
    launches = max(math.ceil(max(map(len, lists), default=1) / _TENSORS_IN_A_LAUNCH), 1)
    unread = call.written if call.name.endswith(("zero_", "copy_")) else ()
    moved = size(*inputs(call), *call.outputs, *call.written) - size(*unread)
    return [Kernel("optimizer.foreach", moved, launches=launches)]


register("*_foreach_* *_fused_*", heavy=True)
register(aten("_foreach_* _amp_foreach_* _fused_adam* _fused_sgd* _fused_adagrad*"), time=_time)
register(aten("_foreach_*"), shape=_shape)
register(aten("_foreach_*_ _amp_foreach_*_ _fused_*_"), shape=lambda a: None)  # in place
register(aten("_foreach_norm"), shape=_norm_shape)
register(aten("_foreach_max _foreach_powsum _foreach_mm"), shape=None)  # not elementwise
register(aten("_foreach_copy_"), takes_cpu=True)
