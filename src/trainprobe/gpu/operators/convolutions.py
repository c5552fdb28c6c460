"""Convolutions: implicit matrix products, except for depthwise ones."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainprobe.gpu.operators.layouts import (
    count,
    is_channels_last,
    result_of,
    runs_along_channels,
    size,
)
from trainprobe.gpu.operators.pointwise import copy_of
from trainprobe.gpu.operators.products import tiled
from trainprobe.gpu.operators.reductions import partial_results
from trainprobe.gpu.operators.registry import Arguments, register
from trainprobe.gpu.operators.scratch import Scratch, copies_of
from trainprobe.gpu.operators.tensors import format_of, like, torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu
from trainprobe.units import round_up

_FUSED_WINOGRAD_PENALTY = 1.5  # its transforms run on the same units as its products


class Convolution(NamedTuple):
    """One of the three passes over a layer, as far as cuDNN's workspace depends on it."""

    computes: str  # "output", "input" or "weight"
    input: tuple[int, ...]
    output: tuple[int, ...]
    weight: tuple[int, ...]
    strided: bool
    dtype: str
    itemsize: int
    channels_last: bool


class _Shape(NamedTuple):
    """In the direction of an ordinary convolution; a transposed one runs it backwards."""

    source: TensorSpec
    weight: TensorSpec
    result: TensorSpec
    groups: int
    stride: int  # over all dimensions together
    dilated: bool
    last: bool  # channels last

    @property
    def is_simple(self) -> bool:
        return self.groups == self.stride == 1 and not self.dilated

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def flops(self) -> float:
        return 2.0 * count(self.result) * self.weight.shape[1] * self.taps

    @property
    def bytes(self) -> int:
        return size(self.source, self.weight, self.result)


def _format(a: Arguments) -> Any:
    """cuDNN works channels-last if either the input or the weight is."""
    formats = {format_of(a["input"]), format_of(a["weight"])}
    formats.discard(torch.contiguous_format)
    if not formats or a["input"].dtype == torch.double:
        return torch.contiguous_format
    return formats.pop()


def _shape(a: Arguments) -> Any:
    x, weight = a["input"], a["weight"]
    for name in ("weight", "bias"):
        if a[name] is not None and a[name].dtype != x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({a[name].dtype}) should be the same"
            )
    expected = weight.shape[0] if a["transposed"] else weight.shape[1] * a["groups"]
    if x.shape[1] != expected:
        raise RuntimeError(
            f"Given groups={a['groups']}, weight of size {list(weight.shape)}, expected "
            f"input{list(x.shape)} to have {expected} channels, but got {x.shape[1]} instead"
        )
    return like(torch.ops.aten.convolution(*a.values()), _format(a))


def _backward_shape(a: Arguments) -> Any:
    wanted, memory_format = a["output_mask"], _format(a)
    return (
        like(a["input"], memory_format) if wanted[0] else None,
        like(a["weight"], memory_format) if wanted[1] else None,
        a["weight"].new_empty(a["grad_output"].shape[1]) if wanted[2] else None,
    )


def _describe(call: Operator, is_last: Callable[[TensorSpec], bool]) -> tuple[_Shape, list[str]]:
    """The layer, and the passes that the call runs, in the order of their outputs."""
    a = call.arguments
    x, weight, y = a["input"], a["weight"], a.get("grad_output") or result_of(call)
    source, result = (y, x) if a["transposed"] else (x, y)
    stride, dilated = math.prod(a["stride"]), max(a["dilation"]) > 1
    last = is_last(x) or is_last(weight)
    there, back = ("data", "forward") if a["transposed"] else ("forward", "data")
    wanted = (False, *a["output_mask"]) if "output_mask" in a else (True,)
    passes = list(itertools.compress((there, back, "weight"), wanted))
    return _Shape(source, weight, result, a["groups"], stride, dilated, last), passes


def _scratch(call: Operator) -> Scratch:
    a, (shape, passes) = call.arguments, _describe(call, is_channels_last)
    x, source = a["input"], shape.source
    if not all(x.shape) or shape.groups == x.shape[1] > 1:
        passes = []  # depthwise kernels read their operands where they lie
    layer = source.shape, shape.result.shape, shape.weight.shape, shape.stride > 1
    computes = {"forward": "output", "data": "input", "weight": "weight"}
    sums_bias = "output_mask" in a and a["output_mask"][2]
    pixels = [0, *range(2, len(x.shape))]
    return Scratch(
        copies_of(call, "input", "weight", "grad_output", channels_last=shape.last),
        elastic=tuple(
            Convolution(computes[name], *layer, source.dtype, source.itemsize, shape.last)
            for name in passes
        ),
        by_card=partial_results(a["grad_output"], pixels) if sums_bias else None,
    )


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    a, (shape, passes) = call.arguments, _describe(call, runs_along_channels)
    x, y = a["input"], shape.source if a["transposed"] else shape.result
    if "output_mask" in a:
        extra = [Kernel("reduction.outer", size(y), count(y))] * bool(a["output_mask"][2])
    else:
        extra = [Kernel("elementwise.broadcast", 2 * size(y), count(y))] * bool(a["bias"])
    extra += [copy_of(t) for t in (x, y) if shape.last and _is_planar(t)]
    rule = _depthwise if shape.groups > 1 and shape.weight.shape[1] == 1 else _implicit_product
    return [kernel for name in passes for kernel in rule(shape, name, setting)] + extra


def _is_planar(tensor: TensorSpec) -> bool:
    return min(tensor.shape[1], math.prod(tensor.shape[2:])) > 1 and not runs_along_channels(tensor)


def _implicit_product(shape: _Shape, name: str, setting: Setting) -> list[Kernel]:
    unit, groups = setting.unit(shape.weight, "cudnn"), shape.groups
    plain = unit in ("fp32", "fp64")
    inward, outward = shape.weight.shape[1], shape.weight.shape[0] // groups
    multiple = 1 if plain else 16 // shape.weight.itemsize  # tensor cores read 16 bytes at a time
    ragged = inward > 4 and bool(inward % multiple or outward % multiple)
    variant = _variant(shape, name, plain)
    if variant.startswith("narrow"):  # neighbouring groups share a block-diagonal tile
        groups, inward, outward = math.ceil(groups * inward / 32), 32, 32
    inward, outward = round_up(inward, multiple), round_up(outward, multiple)
    places = count(shape.result) // max(shape.result.shape[1], 1)
    m, n, k = {
        "forward": (places, outward, inward * shape.taps),
        "data": (places * shape.stride, inward, outward * math.ceil(shape.taps / shape.stride)),
        "weight": (outward, inward * shape.taps, places),
    }[name]
    flops, outputs = tiled(groups, m, n, k, setting.gpu.sm_count, unit)
    gathered = groups * places * inward * shape.taps
    kind = f"convolution.{variant}"
    if variant == "grouped_backward" and shape.last and shape.weight.shape[1] > 32:
        kind = "wide_grouped_convolution.backward"  # very slow in the one cuDNN that was measured
    kernels = [Kernel(kind, shape.bytes, outputs + gathered / 4, flops, unit, shape.flops)]
    if not plain and not shape.last:  # tensor cores want channels last, so cuDNN converts
        kind = "layout_conversion.pointwise" if shape.taps == 1 else "layout_conversion.spatial"
        elements = shape.bytes / shape.weight.itemsize
        kernels.append(Kernel(kind, 2 * shape.bytes, elements, launches=3))
    elif ragged:
        kernels.append(Kernel("layout_conversion.padding", 2 * shape.bytes, launches=3))
    elif plain and shape.weight.shape[2:] == (3, 3) and shape.is_simple:
        options = [*kernels, *_winograd(shape, name, unit, setting.gpu)]
        return [min(options, key=lambda kernel: _rough_seconds(kernel, setting.gpu))]
    return kernels


def _winograd(shape: _Shape, name: str, unit: str, gpu: Gpu) -> Iterator[Kernel]:
    """Fewer products, on transformed tiles: small ones on the chip, or large ones in memory."""
    batch, outward, height, width = shape.result.shape
    inward = shape.weight.shape[1]
    for variant, side in (("fused", 2), ("staged", 4))[name == "weight" :]:
        tiles, points = batch * math.ceil(height / side) * math.ceil(width / side), (side + 2) ** 2
        m, n, k = {
            "forward": (tiles, outward, inward),
            "data": (tiles, inward, outward),
            "weight": (outward, inward, tiles),
        }[name]
        flops, _ = tiled(points, m, n, k, gpu.sm_count, unit)
        images = tiles * points * (inward + outward)
        stored = points * inward * outward + images * (variant == "staged")
        moved = shape.bytes + 2 * stored * shape.weight.itemsize
        flops *= _FUSED_WINOGRAD_PENALTY if variant == "fused" else 1
        yield Kernel(
            f"convolution.winograd_{variant}", moved, images, flops, unit, shape.flops, side
        )


def _rough_seconds(kernel: Kernel, gpu: Gpu) -> float:
    arithmetic = kernel.flops / ((gpu.fp32_tflops or 1) * 1e12)
    return arithmetic + kernel.bytes / (gpu.memory_bytes_per_second or 1e11)


def _variant(shape: _Shape, name: str, plain: bool) -> str:
    inward, backward = shape.weight.shape[1], "_backward" * (name != "forward")
    if plain:
        return "plain" + backward
    if shape.groups > 1:
        square = inward * shape.groups == shape.weight.shape[0]
        return ("narrow" if square and inward in (4, 8, 16, 32) else "grouped") + backward
    if inward <= 4:
        return "stem" + backward
    if name == "data" and shape.stride > 1:
        return "strided_data"
    return f"{'pointwise' if shape.taps == 1 else 'spatial'}_{name}"


def _depthwise(shape: _Shape, name: str, setting: Setting) -> list[Kernel]:
    if shape.last:
        variant = "last" if shape.weight.shape[-1] <= 3 else "last_wide"
    else:
        variant = "planar" if _cudnn_takes_planar(shape) else "native"
    kind = f"depthwise_convolution.{variant}{'_backward' * (name != 'forward')}"
    visited = count(shape.source if name == "data" else shape.result)
    return [Kernel(kind, shape.bytes, visited * shape.taps, useful_flops=shape.flops)]


def _cudnn_takes_planar(shape: _Shape) -> bool:
    """Otherwise torch runs a simple kernel of its own."""
    window, channels, width = shape.weight.shape[2:], shape.groups, shape.source.shape[-1]
    if shape.weight.dtype != "float16":
        return False
    if shape.dilated or window not in ((1, 1), (3, 3), (5, 5)) or width < 7:
        return False
    return shape.stride == 1 or channels >= 512 or (channels >= 256 and width >= 28)


# Convolutions predict offsets, which are small; linear layers predict scores, which compete.
register("*convolution*", heavy=True, guess_scale=0.25)
register("aten::convolution", shape=_shape, scratch=_scratch, time=_time)
register("aten::convolution_backward", shape=_backward_shape, scratch=_scratch, time=_time)
