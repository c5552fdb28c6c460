"""CPU versions of the operators that only CUDA has, for when real values are needed.

Each takes the call's arguments by name, with 16-bit tensors widened to fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten
Arguments = dict[str, Any]


def gradients(
    function: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[torch.Tensor | None],
    upstream: Sequence[torch.Tensor],
) -> list[torch.Tensor | None]:
    """Differentiate by running the forward pass again."""
    leaves = [t if t is None else t.detach().requires_grad_() for t in inputs]
    with torch.enable_grad():
        outputs = function(*leaves)[: len(upstream)]
    wanted = [t for t in leaves if t is not None]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, materialize_grads=True))
    return [t if t is None else next(found) for t in leaves]


def seeded(seed: torch.Tensor, function: Callable[[], Any]) -> Any:
    """Call with the CPU's generator at `seed`, so that backward sees forward's dropout."""
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(int(seed.flatten()[0]))
    try:
        return function()
    finally:
        torch.set_rng_state(before)


def new_seed(dropout: float) -> torch.Tensor:
    return torch.randint(1 << 62, ()) if dropout else torch.zeros((), dtype=torch.int64)


def _attend(a: Arguments, seed: torch.Tensor, *tensors: Any) -> tuple[torch.Tensor]:
    options = {"dropout_p": a["dropout_p"], "is_causal": a["is_causal"], "scale": a["scale"]}
    grouped = tensors[0].shape[1] != tensors[1].shape[1]
    attention = aten.scaled_dot_product_attention.default
    return (seeded(seed, lambda: attention(*tensors, **options, enable_gqa=grouped)),)


def _attention(seed_position: int) -> Callable[[Arguments], Any]:
    def forward(a: Arguments) -> Any:
        seed = new_seed(a["dropout_p"])
        (output,) = _attend(a, seed, a["query"], a["key"], a["value"], a.get("attn_bias"))
        return (output, *[None] * (seed_position - 1), seed)

    return forward


def _attention_backward(a: Arguments) -> Any:
    upstream = a["grad_out"] if "grad_out" in a else a["grad_out_"]
    inputs = [a["query"], a["key"], a["value"], a.get("attn_bias")]
    return gradients(lambda *t: _attend(a, a["philox_seed"], *t), inputs, [upstream])


def _rms_norm(a: Arguments) -> Any:
    x, axes = a["input"], list(range(-len(a["normalized_shape"]), 0))
    eps = torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]
    scale = torch.rsqrt(x.square().mean(axes, keepdim=True) + eps)
    return (x * scale if a["weight"] is None else x * scale * a["weight"]), scale


def _rms_norm_backward(a: Arguments) -> Any:
    axes = list(range(-len(a["normalized_shape"]), 0))
    normal, upstream = a["input"] * a["rstd"], a["grad_out"]
    inner = upstream if a["weight"] is None else upstream * a["weight"]
    for_input = (inner - normal * (inner * normal).mean(axes, keepdim=True)) * a["rstd"]
    return for_input, (upstream * normal).sum_to_size(a["normalized_shape"])


def _softmax(op: Any) -> Callable[[Arguments], Any]:
    return lambda a: op(a["self"], a["dim"], False)


def _softmax_backward(op: Any) -> Callable[[Arguments], Any]:
    return lambda a: op(a["grad_output"], a["output"], a["dim"], a["output"].dtype)


REFERENCES: dict[str, Callable[[Arguments], Any]] = {
    "aten::_scaled_dot_product_flash_attention": _attention(6),
    "aten::_scaled_dot_product_cudnn_attention": _attention(6),
    "aten::_scaled_dot_product_efficient_attention": _attention(2),
    "aten::_scaled_dot_product_flash_attention_backward": _attention_backward,
    "aten::_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "aten::_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::_softmax": _softmax(aten._softmax),
    "aten::_log_softmax": _softmax(aten._log_softmax),
    "aten::_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "aten::_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
}
