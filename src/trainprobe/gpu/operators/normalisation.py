"""Batch, group, layer and RMS normalisation."""

import math
from typing import Any

from trainprobe.gpu.operators.layouts import (
    count,
    innermost,
    is_channels_last,
    runs_along_channels,
    size,
)
from trainprobe.gpu.operators.pointwise import copy_of
from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.scratch import Scratch, copied_first, copies_of
from trainprobe.gpu.operators.tensors import Tensor, format_of, like, torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator
from trainprobe.units import round_up


def _statistics(x: Tensor, shape: Any) -> Tensor:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _gradients(a: Arguments, memory_format: Any, shape: Any) -> Any:
    x, wanted = a["input"], a["output_mask"]
    source = x if a["weight"] is None else a["weight"]
    rest = [source.new_empty(shape) if flag else None for flag in wanted[1:]]
    return (like(x, memory_format) if wanted[0] else None, *rest)


def _batch_shape(a: Arguments) -> Any:
    x = a["input"]
    for name in ("weight", "running_mean"):
        if a[name] is not None and a[name].numel() != x.shape[1]:
            raise RuntimeError(
                f"{name} should contain {x.shape[1]} elements, not {a[name].numel()}"
            )
    channels = x.shape[1]
    return like(x, format_of(x)), _statistics(x, channels), _statistics(x, channels)


def _batch_backward_shape(a: Arguments) -> Any:
    return _gradients(a, format_of(a["input"]), a["input"].shape[1])


def _batch_scratch(call: Operator) -> Scratch:
    last = is_channels_last(call.arguments["input"])
    return Scratch(copies_of(call, "input", "grad_out", channels_last=last))


def _batch_time(call: Operator, setting: Setting) -> list[Kernel]:
    a, backward = call.arguments, "backward" in call.name
    x = a["input"]
    last = runs_along_channels(x) or math.prod(x.shape[2:]) == 1
    layout, elements = "last" if last else "planar", float(count(x))
    if not (backward or a.get("training")):
        return [Kernel(f"normalisation.frozen_{layout}", 2 * size(x), elements)]
    if not last:  # one block for each channel
        elements *= round_up(x.shape[1], setting.gpu.sm_count) / max(x.shape[1], 1)
    kind = f"normalisation.batch_{layout}{'_backward' * backward}"
    return [Kernel(kind, (5 if backward else 3) * size(x), elements)]


def _group_shape(a: Arguments) -> Any:
    """Unlike the CPU's, CUDA's result is contiguous whatever the input's layout."""
    x, groups = a["input"], (a["N"], a["group"])
    return like(x), x.new_empty(groups), x.new_empty(groups)


def _group_time(call: Operator, setting: Setting) -> list[Kernel]:
    x, passes = call.arguments["input"], 5 if "backward" in call.name else 3
    return [Kernel("normalisation.group", passes * size(x), passes * count(x), launches=3)]


def _row_statistics(a: Arguments) -> Tensor:
    x, normalized = a["input"], a["normalized_shape"]
    if list(x.shape[-len(normalized) :]) != list(normalized):
        raise RuntimeError(
            f"Given normalized_shape={list(normalized)}, expected input with that trailing "
            f"shape, but got input of size {list(x.shape)}"
        )
    return _statistics(x, [*x.shape[: -len(normalized)], *[1] * len(normalized)])


def _row_shape(a: Arguments) -> Any:
    return like(a["input"]), _row_statistics(a), _row_statistics(a)


def _row_backward_shape(a: Arguments) -> Any:
    return _gradients(a, None, a["normalized_shape"])


def _row_time(call: Operator, setting: Setting) -> list[Kernel]:
    """A block of threads takes each row, so short rows leave most of it idle."""
    x, backward = call.arguments["input"], "backward" in call.name
    width = max(math.prod(call.arguments["normalized_shape"]), 1)
    moved, elements = (5 if backward else 2) * size(x), count(x) / width * (width + 512)
    kind = f"normalisation.layer{'_backward' * backward}"
    copies = [copy_of(x)] if innermost(x) not in (-1, None) else []
    return [*copies, Kernel(kind, moved, elements, launches=1 + backward)]


def _rms_values(a: Arguments) -> Any:
    x, axes = a["input"], list(range(-len(a["normalized_shape"]), 0))
    eps = torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]
    scale = torch.rsqrt(x.square().mean(axes, keepdim=True) + eps)
    return (x * scale if a["weight"] is None else x * scale * a["weight"]), scale


def _rms_backward_values(a: Arguments) -> Any:
    axes = list(range(-len(a["normalized_shape"]), 0))
    normal, upstream = a["input"] * a["rstd"], a["grad_out"]
    inner = upstream if a["weight"] is None else upstream * a["weight"]
    for_input = (inner - normal * (inner * normal).mean(axes, keepdim=True)) * a["rstd"]
    return for_input, (upstream * normal).sum_to_size(a["normalized_shape"])


_dense = copied_first("input", "grad_out")

register("*batch_norm* *group_norm* *layer_norm* *rms_norm*", heavy=True)
register(aten("native_batch_norm*"), scratch=_batch_scratch, time=_batch_time)
register(aten("native_batch_norm"), shape=_batch_shape, writes=("running_mean", "running_var"))
register(aten("native_batch_norm_backward"), shape=_batch_backward_shape)
register(aten("_native_batch_norm_legit*"), time=_batch_time)
register(aten("native_group_norm*"), scratch=_dense, time=_group_time)
register(aten("native_group_norm"), shape=_group_shape)
register(aten("native_group_norm_backward"), shape=lambda a: _gradients(a, None, a["C"]))
register(aten("native_layer_norm* _fused_rms_norm*"), scratch=_dense, time=_row_time)
register(aten("native_layer_norm"), shape=_row_shape)
register(aten("native_layer_norm_backward _fused_rms_norm_backward"), shape=_row_backward_shape)
register(aten("_fused_rms_norm"), shape=lambda a: _row_shape(a)[:2], values=_rms_values)
register(aten("_fused_rms_norm_backward"), values=_rms_backward_values)
