"""Counts the true values of a mask that is too large to compute, from a sample of its elements."""

import math
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device import ends, host, plausible, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.values import Node, Ref
from trainprobe.gpu.nested import each

_SAMPLES = (1 << 15, 1 << 18, 1 << 21)
_ENOUGH = 4000  # true values, which put the share within a few percent
_DEVIATIONS = 3


class Estimate(NamedTuple):
    total: int  # of true values, erring high
    is_guess: bool  # rather than statistics of exact or random values


class _CannotSample(Exception):
    """An element depends on more than the same element of each input."""


def count(mask: Ref, operator: str) -> int:
    """How many values are true, with a record of how that is known."""
    total, is_guess = _estimate(mask)
    if not is_guess:
        card.assume("A mask too large to compute was counted from a sample, erring high.")
        return total
    card.guessed("shape", operator)
    return total if ends.end == "typical" else ends.selected(math.prod(mask.shape))


def _estimate(mask: Ref) -> Estimate:
    """The same mask always gives the same count. One that cannot be sampled is all true."""
    elements = math.prod(mask.shape)
    with host.plain_torch():
        for size in _SAMPLES:
            sampler, generator = _Sampler(), torch._C.Generator().manual_seed(0)
            index = [torch.randint(n, (size,), generator=generator) for n in mask.shape]
            try:
                hits = int(sampler.at(mask, index).count_nonzero())
            except (_CannotSample, RuntimeError):
                return Estimate(elements, True)
            if hits >= _ENOUGH:
                break
    margin = _DEVIATIONS * math.sqrt(hits * (1 - hits / size)) + _DEVIATIONS**2
    return Estimate(min(elements, math.ceil(elements * (hits + margin) / size)), sampler.guessed)


class _Sampler:
    """Runs elementwise recipes on chosen elements. `index` has a tensor for each dimension."""

    def __init__(self) -> None:
        self.guessed = False
        self._found: dict[tuple[Node, int], torch.Tensor] = {}

    def at(self, ref: Ref, index: list[torch.Tensor]) -> torch.Tensor:
        offsets = torch.full_like(index[0], ref.offset)
        for positions, size, step in zip(index[::-1], ref.shape[::-1], ref.stride[::-1]):  # noqa: B905
            if size > 1:
                offsets.add_(positions, alpha=step)
        key = ref.node, int(offsets.sum())  # so that a value which is used twice agrees
        if key not in self._found:
            self._found[key] = self._elements(ref, offsets)
        return self._found[key]

    def _elements(self, ref: Ref, offsets: torch.Tensor) -> torch.Tensor:
        node, length = ref.node, ref.nbytes // ref.dtype.itemsize
        if ref.slot in node.storages or max(node.widest, length) <= values.LIMIT:
            values.settle(node)
            self.guessed |= not node.exact
            return host.view(values._storage(ref), ref.dtype, (length,), (1,), 0)[offsets]
        if node.call is not None:
            return self._run(ref, offsets)
        if node.exact:
            return torch.zeros_like(offsets, dtype=ref.dtype)
        if not ref.dtype.is_floating_point:
            raise _CannotSample
        self.guessed = True
        return plausible.at(offsets, ref.dtype, node.plan.rules.guess_scale if node.plan else 1.0)

    def _run(self, ref: Ref, offsets: torch.Tensor) -> torch.Tensor:
        node, plan = ref.node, ref.node.plan
        assert plan is not None
        elementwise = (
            plan.rules.role in ("converts", "fills") or torch.Tag.pointwise in plan.op.tags
        )
        if not elementwise or len(plan.outputs) + len(plan.written) != 1:
            raise _CannotSample
        result: Any = plan.outputs[0] if plan.outputs else node.inputs[plan.written[0]]
        if result.dtype != ref.dtype or math.prod(result.shape) * ref.dtype.itemsize != ref.nbytes:
            raise _CannotSample  # only a part of the storage was written
        pairs = zip(result.shape, result.stride, strict=True)
        index = [offsets // max(step, 1) % size for size, step in pairs]

        def sample(given: Ref) -> torch.Tensor:
            if given is result and plan.rules.role == "fills":
                return torch.empty_like(offsets, dtype=given.dtype)
            found = self.at(given, index)
            return found.clone() if given is result else found if given.shape else found[0]

        args, kwargs = each(Ref, sample, node.call)
        kwargs.pop("memory_format", None)
        if plan.random:
            seed = node.seed ^ int(offsets.sum())
            kwargs["generator"] = torch._C.Generator().manual_seed(seed)
        return plan.op(*args, **kwargs)
