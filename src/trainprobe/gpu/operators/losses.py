"""Losses, and the softmax that comes before them."""

import functools
import math
from typing import Any

from trainprobe.gpu.operators.layouts import count, inputs, is_dense, nbytes, size
from trainprobe.gpu.operators.pointwise import unmodelled
from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.scratch import Scratch, ScratchRule, copied_first, copied_later
from trainprobe.gpu.operators.tensors import torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _softmax_shape(a: Arguments) -> Any:
    x = a["self"]
    return x.new_empty(x.shape, dtype=torch.float32 if a["half_to_float"] else x.dtype)


def _backward_shape(a: Arguments) -> Any:
    return a["output"].new_empty(a["output"].shape, dtype=a["input_dtype"])


def _backward_scratch(call: Operator) -> Scratch:
    """CUDA multiplies the gradient by the output first, into a tensor of its own."""
    gradient = call.arguments["grad_output"]
    permuted = all(gradient.stride) and gradient.stride[-1:] > (1,) and not is_dense(gradient)
    return Scratch(workspaces=(nbytes(gradient),) * (1 + permuted))


def _softmax_time(call: Operator, setting: Setting) -> list[Kernel]:
    """Rows of up to 1024 stay in registers, padded to a power of two. Longer ones are reread."""
    x, moved = inputs(call)[0], size(*inputs(call), *call.outputs)
    width = max(x.shape[call.arguments["dim"]], 1) if x.shape else 1
    if "backward" in call.name:
        product = 0 if "log" in call.name else 3 * size(x)
        return [Kernel("softmax.backward", moved + product, count(x))]
    if width > 1024:
        return [Kernel("softmax.long", moved, count(x))]
    return [Kernel("softmax.short", moved, count(x) / width * 2 ** math.ceil(math.log2(width)))]


def _register_softmax(name: str, backward_scratch: ScratchRule) -> None:
    """The CPU's kernels do not change the dtype on the way, so the values are given in one."""
    backward = f"{name}_backward_data"

    def values(a: Arguments) -> Any:
        return getattr(torch.ops.aten, name)(a["self"], a["dim"], False)

    def backward_values(a: Arguments) -> Any:
        y = a["output"]
        return getattr(torch.ops.aten, backward)(a["grad_output"], y, a["dim"], y.dtype)

    both = functools.partial(register, time=_softmax_time)
    both(aten(name), shape=_softmax_shape, scratch=copied_later("self"), values=values)
    both(aten(backward), shape=_backward_shape, scratch=backward_scratch, values=backward_values)


def _elementwise_loss(call: Operator) -> Scratch:
    """Every element's loss is stored before it is averaged."""
    a = call.arguments
    largest = max(nbytes(a["self"]), nbytes(a["target"]))
    return Scratch(workspaces=(largest,) if a["reduction"] else ())


def _picked_loss(call: Operator, setting: Setting) -> list[Kernel]:
    """nll_loss reads one score for each label. Its gradient is mostly zeros."""
    labels = call.arguments["target"]
    return [Kernel("indexing.gather", 8 * size(labels) + size(*call.outputs), count(labels))]


_register_softmax("_softmax", _backward_scratch)
_register_softmax("_log_softmax", copied_later("grad_output"))
register(aten("mse_loss smooth_l1_loss huber_loss"), scratch=_elementwise_loss)
register(aten("nll_loss*_forward nll_loss*_backward"), time=_picked_loss)
register("aten::nll_loss2d_forward", scratch=copied_first("self"))
register("aten::*ctc_loss*", time=unmodelled)
register("aten::_ctc_loss_backward", scratch=lambda c: Scratch((nbytes(c.arguments["log_alpha"]),)))
register(aten("*_loss *_loss*_forward binary_cross_entropy"), loss=True)
