"""RNN, LSTM and GRU as cuDNN runs them: one kernel for all layers, with a reserve for backward."""

import functools
from typing import Any

import torch

from trainprobe.gpu.device import backend, plans
from trainprobe.gpu.device.card import card
from trainprobe.gpu.operators.recurrent import KEPT

_COMMON = (
    "Tensor input, Tensor[] states, Tensor[] weights, Tensor? batch_sizes, str mode, bool biases, "
    "int layers, float dropout, bool train, bool bidirectional"
)
_library = torch.library.Library("trainprobe", "FRAGMENT")


def install() -> None:
    _library.define(
        f"rnn({_COMMON}, bool keep) -> Tensor[]", tags=torch.Tag.nondeterministic_seeded
    )
    _library.define(f"rnn_backward({_COMMON}, Tensor seed, Tensor[] upstream) -> Tensor[]")
    torch.library.register_fake("trainprobe::rnn", _fake, lib=_library)
    for mode in KEPT:
        backend.replace_composite(f"{mode}.input", functools.partial(_padded, mode))
        backend.replace_composite(f"{mode}.data", functools.partial(_packed, mode))
    backend.replace_composite("_thnn_fused_lstm_cell", _lstm_cell)
    backend.replace_composite("_thnn_fused_gru_cell", _gru_cell)
    # Flat or not, the weights take the same memory, and flattening would need cuDNN.
    torch.nn.RNNBase.flatten_parameters = lambda self: None  # type: ignore[method-assign]


def _fake(*args: Any) -> Any:
    """torch.export records the layer's own operator, but asks this one for the shapes."""
    rnn = plans.operation(torch.ops.trainprobe.rnn.default)
    assert rnn.rules.shape is not None
    return rnn.rules.shape(rnn.named(args, {}))


def _padded(mode: str, x: torch.Tensor, states: Any, weights: Any, *options: Any) -> Any:
    *options_left, batch_first = options
    x = x.transpose(0, 1) if batch_first else x
    output, *final = _packed(mode, x.contiguous(), None, states, weights, *options_left)
    return (output.transpose(0, 1) if batch_first else output, *final)


def _packed(mode: str, x: Any, batch_sizes: Any, states: Any, weights: Any, *options: Any) -> Any:
    states = states if isinstance(states, list) else [states]
    settings = (batch_sizes, mode, *options)
    keep = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *states, *weights))
    return _Recurrent.apply(settings, keep, len(states), x, *states, *weights)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, keep: bool, count: int, x: Any, *rest: Any) -> Any:
        found = torch.ops.trainprobe.rnn(x, rest[:count], rest[count:], *settings, keep)
        *outputs, seed, reserve = found
        card.estimate(reserve.nbytes, "the size of cuDNN's reserve for recurrent layers")
        ctx.settings, ctx.count = settings, count
        ctx.save_for_backward(seed, reserve, outputs[0], x, *rest)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if not ctx.settings[-2]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        seed, _, _, x, *rest = ctx.saved_tensors
        states, weights = rest[: ctx.count], rest[ctx.count :]
        upstream = tuple(t.contiguous() for t in upstream)
        found = torch.ops.trainprobe.rnn_backward(x, states, weights, *ctx.settings, seed, upstream)
        return (None, None, None, *found)


def _lstm_cell(x: Any, hidden: Any, cell: Any, x_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = x + hidden if x_bias is None else x + hidden + x_bias + hidden_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates.new_empty(0)


def _gru_cell(x: Any, hidden: Any, state: Any, x_bias: Any = None, hidden_bias: Any = None) -> Any:
    if x_bias is not None:
        x, hidden = x + x_bias, hidden + hidden_bias
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), hidden.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), x.new_empty(0)
