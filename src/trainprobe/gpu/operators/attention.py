"""The fused kernels of scaled_dot_product_attention."""

import functools
import math
from collections.abc import Callable
from typing import Any

from trainprobe.gpu.operators.layouts import inputs, is_dense_in, nbytes, size
from trainprobe.gpu.operators.pointwise import unmodelled
from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.scratch import Scratch, ScratchRule
from trainprobe.gpu.operators.tensors import Tensor, gradients, new_seed, seeded, torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator
from trainprobe.units import round_up


def _efficient_scratch(call: Operator) -> Scratch:
    """Wide 16-bit heads do not fit in registers, and are accumulated in fp32."""
    output = call.outputs[0]
    wide = output.shape[-1] > 128 and output.itemsize == 2
    return Scratch(workspaces=(2 * nbytes(output),) if wide else ())


def accumulators(rows: int, width: int) -> tuple[int, int]:
    """In backward, each query has a sum and a gradient in fp32."""
    return 4 * rows, 4 * rows * round_up(width, 32 if width <= 128 else 64)


def _backward_scratch(*contiguous: str) -> ScratchRule:
    """The accumulators, and ungrouped key and value gradients."""

    def rule(call: Operator) -> Scratch:
        query, key = call.arguments["query"], call.arguments["key"]
        batch, heads, length, width = query.shape
        rows = batch * heads * round_up(length, 128)
        sizes = [*accumulators(rows, width)]
        if key.shape[1] != heads:
            sizes += [nbytes(key) * heads // key.shape[1]] * 2
        operands = [call.arguments[name] for name in contiguous]
        copies = tuple(nbytes(t) for t in operands if not is_dense_in(t, [0, 2, 1, 3]))
        return Scratch(copies, tuple(sizes))

    return rule


def _packed_backward_scratch(call: Operator) -> Scratch:
    """The same accumulators for sequences laid end to end, each padded to a whole tile."""
    a = call.arguments
    *leading, heads, width = a["query"].shape
    offsets = a.get("cum_seq_q") or a.get("cu_seqlens_q")
    rows = heads * (math.prod(leading) + 128 * (offsets.shape[0] - 1 if offsets else leading[0]))
    return Scratch(workspaces=accumulators(rows, width))


def _attend(a: Arguments, seed: Tensor, *tensors: Any) -> tuple[Tensor]:
    options = {"dropout_p": a["dropout_p"], "is_causal": a["is_causal"], "scale": a["scale"]}
    grouped = tensors[0].shape[1] != tensors[1].shape[1]
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return (seeded(seed, lambda: attention(*tensors, **options, enable_gqa=grouped)),)


def _values(seed_position: int) -> Callable[[Arguments], Any]:
    def forward(a: Arguments) -> Any:
        seed = new_seed(a["dropout_p"])
        (output,) = _attend(a, seed, a["query"], a["key"], a["value"], a.get("attn_bias"))
        return (output, *[None] * (seed_position - 1), seed)

    return forward


def _backward_values(a: Arguments) -> Any:
    upstream = a["grad_out"] if "grad_out" in a else a["grad_out_"]
    given = [a["query"], a["key"], a["value"], a.get("attn_bias")]
    return gradients(lambda *t: _attend(a, a["philox_seed"], *t), given, [upstream])


def _time(call: Operator, setting: Setting) -> list[Kernel]:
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


_FLASH = "aten::_scaled_dot_product_flash_attention"
_CUDNN = "aten::_scaled_dot_product_cudnn_attention"
_EFFICIENT = "aten::_scaled_dot_product_efficient_attention"
_backward = functools.partial(register, values=_backward_values, time=_time)

register("*attention*", heavy=True)
register("aten::*attention*", time=unmodelled)
register(f"{_FLASH} {_CUDNN}", values=_values(6), time=_time)
register(_EFFICIENT, scratch=_efficient_scratch, values=_values(2), time=_time)
_backward(f"{_FLASH}_backward", scratch=_backward_scratch("grad_out", "out"))
_backward(f"{_CUDNN}_backward", scratch=_backward_scratch())
_backward(f"{_EFFICIENT}_backward", scratch=_backward_scratch("grad_out_"))
register(
    aten("_flash_attention_backward _efficient_attention_backward"),
    scratch=_packed_backward_scratch,
)
