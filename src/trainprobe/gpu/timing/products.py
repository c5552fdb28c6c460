"""Matrix products, and the layers made of them: attention and recurrent layers."""

import functools
import math

from trainprobe.gpu.timing.kernels import Kernel, Setting, count, inputs, size
from trainprobe.gpu.timing.streaming import copy_of
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.units import round_up

# Tiles of the output that the libraries choose from, each with its cost per element.
_TENSOR_TILES = ((128, 128, 1.0), (128, 64, 1.1), (64, 64, 1.3), (128, 32, 1.4), (32, 32, 2.0))
_PLAIN_TILES = ((128, 128, 1.0), (128, 64, 1.03), (64, 64, 1.1), (128, 32, 1.15), (32, 32, 1.4))
_SHORTEST_SPLIT = 256  # of the inner dimension, when it is shared out to idle multiprocessors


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


def matrix_product(call: Operator, setting: Setting) -> list[Kernel]:
    tensors = inputs(call)
    left, right = tensors[1:3] if "add" in call.name else tensors[:2]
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


def attention(call: Operator, setting: Setting) -> list[Kernel]:
    """Fused kernels keep the scores on the chip, and skip the tiles that a causal mask hides."""
    a, backward = call.arguments, "backward" in call.name
    query, key, value = a["query"], a["key"], a["value"]
    heads, rows, columns = math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]
    share = min(0.5 + 64 / max(columns, 1), 1.0) if a.get("is_causal") else 1.0
    passes = 2.5 if backward else 1.0
    width = round_up(query.shape[-1], 32) + round_up(value.shape[-1], 32)
    blocks = round_up(heads * math.ceil(rows / 64), setting.gpu.sm_count)
    scores = blocks * 64 * round_up(columns, 64) * share
    useful = 2.0 * passes * heads * rows * columns * (query.shape[-1] + value.shape[-1]) * share
    variant = next((name for name in ("flash", "cudnn") if name in call.name), "efficient")
    unit = setting.unit(query, "matmul")
    if query.itemsize == 4 and setting.gpu.tf32_tflops:  # three TF32 products stand in for one
        variant, unit = "fp32", "tf32"
    kind = f"attention.{variant}{'_backward' * backward}"
    moved = size(*inputs(call), *call.outputs)
    return [Kernel(kind, moved, scores, 2 * passes * scores * width, unit, useful)]


def recurrent(call: Operator, setting: Setting) -> list[Kernel]:
    """For each layer, one product over the whole sequence and then a small one for each step."""
    a = call.arguments
    x, batch = a["input"], a["states"][0].shape[1]
    tokens = count(x) // max(x.shape[-1], 1)
    steps = a["batch_sizes"].shape[0] if a["batch_sizes"] else x.shape[0]
    matrices = [weight for weight in a["weights"] if len(weight.shape) == 2]
    each_layer = len(matrices) // (a["layers"] * (2 if a["bidirectional"] else 1))
    setting = Setting(setting.gpu, {"matmul_tf32": setting.unit(x, "cudnn") == "tf32"})
    kernels = []
    for position, weight in enumerate(matrices):
        gates, width = weight.shape
        whole = product(1, tokens, gates, width, x, setting)._replace(kind="recurrent.whole")
        step = product(1, batch, gates, width, x, setting)
        stepwise = Kernel(
            "recurrent.steps", size(weight) + 4 * tokens * gates * x.itemsize,
            tokens * gates, steps * step.flops, step.unit, whole.useful_flops, 2 * steps,
        )  # fmt: skip
        kernels.append(stepwise if position % each_layer else whole)
        kernels += [whole] if "backward" in call.name else []  # the weight's gradient
    return kernels
