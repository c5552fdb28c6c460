"""flex_attention, which only the compiler fuses. Run eagerly, it stores every score.

The fused kernel visits only the blocks that its mask leaves, and so costs as much as
FlashAttention over that share of the keys.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainprobe.gpu.compiler import tape
from trainprobe.gpu.compiler.capture import thread
from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.flash_attn import FLEX, OVERHANG
from trainprobe.gpu.libraries.stand_ins.flash_operator import operator
from trainprobe.when_imported import when_imported

MODULE = "torch.nn.attention.flex_attention"

_ASSUMPTION = (
    "Compiled flex_attention is costed as FlashAttention over the blocks that each call's first "
    "mask leaves."
)
_SAMPLED_BLOCKS = 4096
_shares: dict[Any, float] = {}


def install() -> None:
    when_imported(MODULE, _fuse)


def _fuse(module: Any) -> None:
    module.flex_attention_hop = functools.partial(_attend, module.flex_attention_hop)
    module.create_block_mask = _without_dense_mask(module.create_block_mask)


def _attend(unfused: Any, q: Any, k: Any, v: Any, score: Any, mask: Any, *rest: Any) -> Any:
    if card.real or not thread.regions or q.is_cpu:
        return unfused(q, k, v, score, mask, *rest)
    card.assume(_ASSUMPTION)
    queries, keys = q.shape[2], k.shape[2]
    # One share for each place, or masks that follow the data would make every step a new one.
    place = card.ledger.where(), getattr(mask[-1], "__code__", None), queries, keys
    if place not in _shares:
        with _aside():
            _shares[place] = _visited_share(mask, *q.shape[:2])
    seen = max(round(_shares[place] * keys) - OVERHANG, 1)
    rows = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, sums, _ = operator()(*rows, *[None] * 3, queries, keys, 0.0, rest[0], seen, -1, 0.0, FLEX)
    return out.transpose(1, 2), sums, sums


def _visited_share(mask: tuple[Any, ...], batch: int, heads: int) -> float:
    """From the mask's own counts of blocks. Those of a long one are too costly to compute."""
    queries, keys, partial, _, full = mask[:5]
    grid = math.ceil(queries / mask[-3]), math.ceil(keys / mask[-2])
    counts = [values.read(each) for each in (partial, full) if each is not None]
    if all(is_exact for _, is_exact in counts):
        return min(sum(float(count.float().mean()) for count, _ in counts) / grid[1], 1.0)
    draw = torch.Generator().manual_seed(0)
    b, h, row, column = (
        torch.randint(count, (_SAMPLED_BLOCKS, 1), generator=draw, device="cpu")
        for count in (batch, heads, *grid)
    )
    corners = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], device="cpu")
    q = (row * mask[-3] + corners[0] * (mask[-3] - 1)).clamp(max=queries - 1)
    k = (column * mask[-2] + corners[1] * (mask[-2] - 1)).clamp(max=keys - 1)
    points = (each.expand_as(q).flatten().to(card.device) for each in (b, h, q, k))
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        is_open = torch.vmap(mask[-1])(*points)
    return float(values.read(is_open)[0].view_as(q).any(1).float().mean())


def _without_dense_mask(create: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled, it counts each block's open places without ever holding the whole mask."""

    @functools.wraps(create)
    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        if card.real or not (thread.regions or kwargs.get("_compile")):
            return create(*args, **kwargs)
        with thread.capture.outside() if thread.capture else contextlib.nullcontext():
            with tape.free_of_charge():
                mask = create(*args, **kwargs)
            tables = {n: t.clone() for n, t in vars(mask).items() if isinstance(t, torch.Tensor)}
        vars(mask).update(tables)
        return mask

    return create_block_mask


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """For our own look at the mask, which is no part of the graph and no read of the program's."""
    capture, on_read, thread.capture, card.on_read = thread.capture, card.on_read, None, None
    try:
        with tape.with_autograd(), torch.no_grad(), tape.free_of_charge():
            yield
    finally:
        thread.capture, card.on_read = capture, on_read
