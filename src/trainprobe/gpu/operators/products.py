"""Matrix products."""

import functools
import math
from typing import Any

from trainprobe.gpu.operators.layouts import count, inputs, nbytes, size
from trainprobe.gpu.operators.pointwise import copy_of
from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.scratch import Scratch
from trainprobe.gpu.operators.tensors import torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.units import round_up

PRODUCTS = aten("""
    mm bmm mv dot vdot addmm addmm_ addbmm addbmm_ baddbmm baddbmm_ addmv addmv_
    _addmm_activation _grouped_mm _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _int_mm
""")
_AFFORDABLE = 1 << 25  # multiply-adds
# Tiles of the output that the libraries choose from, each with its cost per element.
_TENSOR_TILES = ((128, 128, 1.0), (128, 64, 1.1), (64, 64, 1.3), (128, 32, 1.4), (32, 32, 2.0))
_PLAIN_TILES = ((128, 128, 1.0), (128, 64, 1.03), (64, 64, 1.1), (128, 32, 1.15), (32, 32, 1.4))
_SHORTEST_SPLIT = 256  # of the inner dimension, when it is shared out to idle multiprocessors


def _same_dtypes(a: Arguments) -> Any:
    """cuBLAS refuses mixed operands, and the meta kernels do not."""
    left, right = [v.dtype for v in a.values() if isinstance(v, torch.Tensor)][-2:]
    if left != right:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {left} and {right}")
    return NotImplemented


def _grouped_shape(a: Arguments) -> Any:
    """The meta kernel takes only bf16, although CUDA loops over the groups for other dtypes."""
    left, right, offsets = a["self"], a["mat2"], a["offs"]
    groups = [len(left if left.dim() == 3 else offsets)] if left.dim() == right.dim() else []
    shape = [*groups, left.shape[-2], right.shape[-1]]
    return left.new_empty(shape, dtype=a.get("out_dtype") or left.dtype)


def _operands(call: Operator) -> list[TensorSpec]:
    """The two that are multiplied. A bias comes before them, and scales and offsets after."""
    return inputs(call)[1:3] if "add" in call.name else inputs(call)[:2]


def _opaque(call: Operator) -> bool:
    """By arithmetic, not size: thin products move coordinates, and shapes depend on those."""
    return count(call.outputs[0]) * _operands(call)[1].shape[-2:][0] > _AFFORDABLE


def _scratch(call: Operator) -> Scratch:
    """cuBLAS takes row- or column-major matrices; anything else is copied."""

    def usable(t: TensorSpec) -> bool:
        if len(t.shape) < 2:
            return True
        (rows, columns), (down, across) = t.shape[-2:], t.stride[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))

    return Scratch(workspaces=tuple(nbytes(t) for t in _operands(call) if not usable(t)), blas=True)


@functools.lru_cache(maxsize=1 << 14)
def tiled(
    batch: int, m: int, n: int, k: int, sm_count: int, unit: str, largest_only: bool = False
) -> tuple[float, float]:
    """Flops and outputs, counting partly filled tiles and the last, partly filled wave as full."""
    tiles = _PLAIN_TILES if unit in ("fp32", "fp64") else _TENSOR_TILES
    options = []
    for long, short, penalty in tiles[:1] if largest_only else tiles:
        for rows, columns in {(long, short), (short, long)}:
            blocks = max(batch * math.ceil(m / rows) * math.ceil(n / columns), 1)
            for splits in {1, max(1, min(4 * sm_count // blocks, k // _SHORTEST_SPLIT))}:
                outputs = round_up(blocks * splits, sm_count) * rows * columns
                depth = round_up(math.ceil(k / splits), 8 if tiles is _PLAIN_TILES else 32)
                options.append((2.0 * outputs * depth * penalty, float(outputs)))
    return min(options)


def product(batch: int, m: int, n: int, k: int, like: TensorSpec, setting: Setting) -> Kernel:
    gpu, unit = setting.gpu, setting.unit(like, "matmul")
    # From Ampere on, cuBLAS has one batched fp32 kernel.
    largest_only = batch > 1 and unit == "fp32" and gpu.capability >= (8, 0)
    flops, outputs = tiled(batch, m, n, k, gpu.sm_count, unit, largest_only)
    if unit in ("fp32", "fp64"):
        variant = "emulated" if like.dtype == "bfloat16" else "plain"
    else:
        variant = "tensor"
    variant += "_batched" * (batch > 1 and variant != "emulated")
    moved = batch * (m * k + k * n + m * n) * like.itemsize
    return Kernel(f"matrix_product.{variant}", moved, outputs, flops, unit, 2.0 * batch * m * n * k)


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    left, right = _operands(call)
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    batch = math.prod(left.shape[:-2])
    if len(right.shape) > len(left.shape):  # the rows are shared out among experts
        batch, m = right.shape[0], math.ceil(m / max(right.shape[0], 1))
    if min(m, n) == 1:
        return [
            Kernel("matrix_product.vector", size(left, right), useful_flops=2.0 * batch * m * n * k)
        ]
    kernel = product(batch, m, n, k, left, setting)
    steps = (n, *(max(t.stride[-2:]) for t in (left, right)))
    if "tensor" in kernel.kind and any(step * left.itemsize % 16 for step in steps):
        loads = kernel.flops / 128  # without vector loads, each tile fetches one number at a time
        kernel = kernel._replace(kind="matrix_product.unaligned", elements=kernel.elements + loads)
    return [*(copy_of(t) for t in (left, right) if 1 not in t.stride[-2:]), kernel]


register(PRODUCTS, scratch=_scratch, time=_time, heavy=True, opaque=_opaque)
register(aten("mm addmm bmm baddbmm"), shape=_same_dtypes)
register("aten::_grouped_mm", shape=_grouped_shape)
