"""Convolutions: implicit matrix products, except for depthwise ones."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.gpu.timing.kernels import Kernel, Setting, count, is_channels_last, size
from trainprobe.gpu.timing.products import tiled
from trainprobe.gpu.timing.streaming import copy_of
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu
from trainprobe.units import round_up

_FUSED_WINOGRAD_PENALTY = 1.5  # its transforms run on the same units as its products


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


def convolution(call: Operator, setting: Setting) -> list[Kernel]:
    a = call.arguments
    x, weight = a["input"], a["weight"]
    y = a.get("grad_output") or (call.outputs or call.written)[0]
    last = is_channels_last(x) or is_channels_last(weight)
    source, result = (y, x) if a["transposed"] else (x, y)
    stride, dilated = math.prod(a["stride"]), max(a["dilation"]) > 1
    shape = _Shape(source, weight, result, a["groups"], stride, dilated, last)
    there, back = ("data", "forward") if a["transposed"] else ("forward", "data")
    if "output_mask" in a:
        passes = [name for name, on in zip((back, "weight"), a["output_mask"], strict=False) if on]
        extra = [Kernel("reduction.outer", size(y), count(y))] * bool(a["output_mask"][2])
    else:
        passes = [there]
        extra = [Kernel("elementwise.broadcast", 2 * size(y), count(y))] * bool(a["bias"])
    extra += [copy_of(t) for t in (x, y) if last and _is_planar(t)]
    rule = _depthwise if shape.groups > 1 and weight.shape[1] == 1 else _implicit_product
    return [kernel for name in passes for kernel in rule(shape, name, setting)] + extra


def _is_planar(tensor: TensorSpec) -> bool:
    return min(tensor.shape[1], math.prod(tensor.shape[2:])) > 1 and not is_channels_last(tensor)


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
