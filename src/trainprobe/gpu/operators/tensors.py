"""For the rules that handle real tensors, `shape` and `values`, which only the worker calls."""

import sys
from collections.abc import Callable, Sequence
from typing import Any


class _Torch:
    """Stands for torch inside a rule, so that the supervisor can load the rules without it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)


torch: Any = _Torch()
Tensor = Any


def format_of(tensor: Tensor) -> Any:
    return torch._prims_common.suggest_memory_format(tensor)


def like(tensor: Tensor, memory_format: Any = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)


def gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    upstream: Sequence[Tensor],
) -> list[Tensor | None]:
    """Differentiate by running the forward pass again."""
    fresh = [t if t is None else t.detach().requires_grad_() for t in inputs]
    with torch.enable_grad():
        outputs = function(*fresh)[: len(upstream)]
    wanted = [t for t in fresh if t is not None]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, materialize_grads=True))
    return [t if t is None else next(found) for t in fresh]


def seeded(seed: Tensor, function: Callable[[], Any]) -> Any:
    """Call with the CPU's generator at `seed`, so that backward sees forward's dropout."""
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(int(seed.flatten()[0]))
    try:
        return function()
    finally:
        torch.set_rng_state(before)


def new_seed(dropout: float) -> Tensor:
    return torch.randint(1 << 62, ()) if dropout else torch.zeros((), dtype=torch.int64)
