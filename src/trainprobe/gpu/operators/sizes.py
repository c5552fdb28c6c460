"""Operators through which values decide sizes.

An `extreme` rule takes the operator, its arguments with typical values on the CPU, and `choose`,
which turns the most that there could be into how many there are to be. It returns the result.
"""

from collections.abc import Callable
from typing import Any

from trainprobe.gpu.operators.registry import aten, register
from trainprobe.gpu.operators.tensors import Tensor, torch

Choose = Callable[[int], int]


def _positions(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _is_most(choose: Choose) -> bool:
    return choose(1 << 62) == 1 << 62


def _nonzero(op: Any, args: Any, kwargs: Any, choose: Choose) -> Tensor:
    mask = torch.zeros(args[0].shape, dtype=torch.bool, device="cpu")
    mask.view(-1)[: choose(mask.numel())] = True
    return op(mask)


def _nms(op: Any, args: Any, kwargs: Any, choose: Choose) -> Tensor:
    scores = args[1]
    return scores.argsort(descending=True)[: choose(len(scores))].clone()


def _distinct(x: Tensor, count: int, choose: Choose) -> Tensor:
    """Integers stay within their typical range, since programs use them as indices."""
    if not count:
        return _positions(0)
    top = 0 if x.is_floating_point() else int(x.max())
    kinds = min(count, top + 1) if top > 0 or x.dtype == torch.bool else count
    return _positions(count) % choose(kinds)


def _unique(op: Any, args: Any, kwargs: Any, choose: Choose) -> Any:
    x = args[0]
    return op(_distinct(x, x.numel(), choose).view(x.shape).to(x.dtype), *args[1:], **kwargs)


def _unique_slices(op: Any, args: Any, kwargs: Any, choose: Choose) -> Any:
    """Each slice spells a number, in digits that stay within the typical range."""
    x = args[0].movedim(args[1], 0)
    if not x.numel():
        return op(*args, **kwargs)
    base = len(x) if x.is_floating_point() or x.max() < 1 else int(x.max()) + 1
    numbers = _positions(len(x)) % choose(len(x))
    slices = x.new_zeros(len(x), x[0].numel())
    for digit in range(min(slices.shape[1], len(x).bit_length())):
        slices[:, digit], numbers = numbers % base, numbers // base
    return op(slices.view(x.shape).movedim(0, args[1]), *args[1:], **kwargs)


def _bincount(op: Any, args: Any, kwargs: Any, choose: Choose) -> Tensor:
    """The total is fixed, so the ends are one full bin and even bins."""
    x = args[0]
    top = max(int(x.max()), 0) if len(x) else 0
    spread = torch.full_like(x, top) if _is_most(choose) else top - _positions(len(x)) % (top + 1)
    return op(spread.to(x.dtype), *args[1:], **kwargs)


def _repeats(op: Any, args: Any, kwargs: Any, choose: Choose) -> Tensor:
    """Nothing bounds a count of repeats, so all become the largest that is typical, or one."""
    x = args[0]
    each = max(int(x.max()), 1) if len(x) and _is_most(choose) else 1
    result = op(torch.full_like(x, each), *args[1:], **kwargs)
    return result if _is_most(choose) else result[: int(x.sum().clamp(min=choose(len(x))))].clone()


register("aten::nonzero", extreme=_nonzero)
register("*::nms", extreme=_nms)
register(aten("_unique _unique2 unique_consecutive"), extreme=_unique)
register(aten("unique_dim unique_dim_consecutive"), extreme=_unique_slices)
register("aten::bincount", extreme=_bincount)
register("aten::repeat_interleave", extreme=_repeats)

register(aten("gt ge lt le"), role="orders")
register(aten("eq ne"), role="matches")
register(aten("sum any count_nonzero"), role="counts")
register(aten("_to_copy clone"), role="converts")
register(aten("index_put* _index_put* index_fill* scatter*"), role="places")
register(aten("copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_"), role="fills")
