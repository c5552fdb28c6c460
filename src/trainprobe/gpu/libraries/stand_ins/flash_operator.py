"""The operator behind FlashAttention and flex_attention. Like theirs, it can stand in a graph."""

import functools
from typing import Any

import torch

from trainprobe.gpu.device import backend
from trainprobe.gpu.libraries.flash_attn import BACKWARD, FORWARD
from trainprobe.gpu.operators.registry import rules_for

_OPTIONS = (
    "Tensor q, Tensor k, Tensor v, Tensor? starts_q, Tensor? starts_k, Tensor? slopes, "
    "int longest_q, int longest_k, float dropout, float scale, int left, int right, float softcap, "
    "int version"
)
_TENSORS = 6


@functools.cache
def operator() -> Any:
    """It returns the output, the logarithms of the sums, and a seed."""
    _define(FORWARD, _OPTIONS)
    _define(BACKWARD, f"Tensor grad, Tensor out, Tensor seed, {_OPTIONS}")
    backend.implement(
        FORWARD, lambda *given: Attention.apply(torch.is_grad_enabled(), *given), "Autograd"
    )
    return backend.find(FORWARD)


def _define(name: str, parameters: str) -> None:
    torch.library.define(name, f"({parameters}) -> (Tensor, Tensor, Tensor)")
    names, shape = [each.split()[1] for each in parameters.split(", ")], rules_for(name).shape
    assert shape is not None
    backend.implement(name, lambda *given: shape(dict(zip(names, given, strict=True))), "Meta")


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, has_grad: bool, *given: Any) -> Any:
        # A compiled region notes the gradient mode of each operator.
        with torch.set_grad_enabled(has_grad), torch._C._AutoDispatchBelowAutograd():
            out, sums, seed = operator()(*given)
        context.save_for_backward(sums, out, seed, *given[:_TENSORS])
        context.options = given[_TENSORS:]
        context.mark_non_differentiable(sums, seed)
        context.set_materialize_grads(False)
        return out, sums, seed

    @staticmethod
    def backward(context: Any, grad: torch.Tensor, *_: Any) -> Any:
        grad = grad if grad.stride(-1) == 1 else grad.contiguous()
        found = torch.ops.trainprobe.flash_attention_backward(
            grad, *context.saved_tensors[1:], *context.options
        )
        return None, *found, *[None] * (_TENSORS - 3 + len(context.options))
