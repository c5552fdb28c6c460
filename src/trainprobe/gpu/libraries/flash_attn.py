"""FlashAttention's kernels. Tensors are (batch, tokens, heads, width), or packed in one row."""

import math
from typing import Any

from trainprobe.gpu.operators.attention import accumulators
from trainprobe.gpu.operators.layouts import inputs, nbytes, size
from trainprobe.gpu.operators.registry import Arguments, register
from trainprobe.gpu.operators.scratch import Scratch
from trainprobe.gpu.operators.tensors import Tensor, gradients, new_seed, seeded, torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator
from trainprobe.units import round_up

FORWARD, BACKWARD = "trainprobe::flash_attention", "trainprobe::flash_attention_backward"
FLEX = 0  # the "version" of flex_attention's kernel, whose `left` is the keys that a query sees
OVERHANG = 64  # keys that a query visits beyond those, because whole tiles are computed
_TILE = 128


def _shape(a: Arguments) -> Any:
    q = a["q"]
    sums = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], a["v"].shape[-1])), sums, q.new_empty(2, dtype=torch.int64)


def _backward_shape(a: Arguments) -> Any:
    return tuple(a[name].new_empty(a[name].shape) for name in "qkv")


def _is_flex(call: Operator) -> bool:
    return call.arguments["version"] == FLEX


def _sequences(call: Operator) -> int:
    starts = call.arguments["starts_q"]
    return max(starts.shape[0] - 1 if starts else call.arguments["q"].shape[0], 1)


def _backward_scratch(call: Operator) -> Scratch:
    """An fp32 accumulator for the query's gradient, and ungrouped key and value gradients."""
    q, k, count = call.arguments["q"], call.arguments["k"], _sequences(call)
    tokens, heads, width = q.shape[-3:]
    packed = call.arguments["starts_q"] is not None
    rows = heads * (tokens + _TILE * count if packed else count * round_up(tokens, _TILE))
    if _is_flex(call):  # it needs neither
        return Scratch(workspaces=(4 * rows,))
    sizes = [*accumulators(rows, width)]
    if k.shape[-2] != heads:  # version 3 adds them up in fp32 instead
        sizes += [nbytes(k) * (heads // k.shape[-2] if call.arguments["version"] == 2 else 2)] * 2
    return Scratch(workspaces=tuple(sizes))


def _time(call: Operator, setting: Setting) -> list[Kernel]:
    a, backward = call.arguments, call.name == BACKWARD
    q, k = a["q"], a["k"]
    queries, heads, width = math.prod(q.shape[:-2]), q.shape[-2], q.shape[-1]
    # The lengths of packed sequences are values, so a query's is put between the mean and the most.
    keys = (math.prod(k.shape[:-2]) / _sequences(call) + a["longest_k"]) / 2
    seen = min(keys, a["left"]) if a["left"] >= 0 else keys
    if a["right"] == 0 and a["longest_q"] > 1:
        seen -= seen * seen / max(2 * keys, 1)
    tiles = _sequences(call) * 64 if a["longest_q"] < 64 else queries
    passes, scores = (
        2.5 if backward else 1.0,
        tiles * heads * min(seen + OVERHANG, round_up(int(keys), 64)),
    )
    hopper = a["version"] == 3 and setting.gpu.capability[0] == 9
    kind = f"attention.{'cudnn' if hopper else 'flash'}{'_backward' * backward}"
    flops, useful = 4 * passes * scores * round_up(width, 32), 4 * passes * queries * heads * seen
    moved = size(*inputs(call), *call.outputs)
    return [Kernel(kind, moved, scores, flops, setting.unit(q, "matmul"), useful * width)]


def _attend(a: Arguments, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence. Its masks are aligned to the last key."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * a["scale"]
    if a["softcap"]:
        scores = a["softcap"] * torch.tanh(scores / a["softcap"])
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    hidden = ((ahead > a["right"]) & (a["right"] >= 0)) | ((-ahead > a["left"]) & (a["left"] >= 0))
    scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    weights = torch.nn.functional.dropout(scores.softmax(-1).masked_fill(hidden, 0), a["dropout"])
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1)


def _attend_all(a: Arguments, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    packed, slopes = a["starts_q"] is not None, a["slopes"]
    rows = [q, k, v]
    if packed:
        starts = [a[name][1:-1].tolist() for name in ("starts_q", "starts_k", "starts_k")]
        rows = [tensor.tensor_split(at) for tensor, at in zip(rows, starts, strict=True)]
    count = len(rows[0])
    each = [None] * count if slopes is None else slopes.expand(count, -1)
    outputs, sums = zip(*(_attend(a, *row) for row in zip(*rows, each, strict=True)), strict=True)
    if packed:
        return torch.cat(outputs), torch.cat(sums, 1)
    return torch.stack(outputs), torch.stack(sums)


def _values(a: Arguments) -> Any:
    seed = new_seed(a["dropout"])
    return *seeded(seed, lambda: _attend_all(a, a["q"], a["k"], a["v"])), seed.repeat(2)


def _backward_values(a: Arguments) -> Any:
    def forward(*tensors: Tensor) -> Any:
        return seeded(a["seed"], lambda: _attend_all(a, *tensors))

    return gradients(forward, [a["q"], a["k"], a["v"]], [a["grad"]])


register(f"{FORWARD} {BACKWARD}", time=_time, heavy=True, opaque=_is_flex)
register(FORWARD, shape=_shape, values=_values)
register(BACKWARD, shape=_backward_shape, values=_backward_values, scratch=_backward_scratch)
