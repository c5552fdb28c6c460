"""RNN, LSTM and GRU as cuDNN runs them. device/recurrent.py defines the two operators."""

import functools
import math
from typing import Any

from trainprobe.gpu.operators.layouts import count, nbytes, size
from trainprobe.gpu.operators.products import product
from trainprobe.gpu.operators.registry import Arguments, register
from trainprobe.gpu.operators.scratch import Scratch
from trainprobe.gpu.operators.tensors import Tensor, gradients, new_seed, seeded, torch
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator

# Numbers kept for each hidden unit, time step and layer: the gates, the states and the output.
# cuDNN does not publish the size of its reserve, so these are estimates.
KEPT = {"lstm": 6, "gru": 5, "rnn_tanh": 2, "rnn_relu": 2}


def _shape(a: Arguments) -> Any:
    x, states, directions = a["input"], a["states"], 1 + a["bidirectional"]
    output = x.new_empty((*x.shape[:-1], states[0].shape[-1] * directions))
    per_unit = KEPT[a["mode"]] + bool(a["dropout"] and a["train"])
    kept = x.shape[:-1].numel() * states[-1].shape[-1] * directions * a["layers"] * per_unit
    seed = x.new_empty((), dtype=torch.int64)
    return [output, *(s.new_empty(s.shape) for s in states), seed, x.new_empty(kept * a["keep"])]


def _backward_shape(a: Arguments) -> Any:
    return [t.new_empty(t.shape) for t in _operands(a)]


def _operands(a: Arguments) -> list[Tensor]:
    return [a["input"], *a["states"], *a["weights"]]


def _run(a: Arguments, seed: Tensor, x: Tensor, *rest: Tensor) -> Any:
    layer, split = getattr(torch.ops.aten, a["mode"]), len(a["states"])
    options = [a[name] for name in ("biases", "layers", "dropout", "train", "bidirectional")]
    given = (rest[:split] if a["mode"] == "lstm" else rest[0], rest[split:], *options)
    if a["batch_sizes"] is None:
        return seeded(seed, lambda: layer.input(x, *given, False))
    return seeded(seed, lambda: layer.data(x, a["batch_sizes"], *given))


def _values(a: Arguments) -> Any:
    seed = new_seed(a["dropout"] and a["train"])
    return [*_run(a, seed, *_operands(a)), seed]


def _backward_values(a: Arguments) -> Any:
    return gradients(functools.partial(_run, a, a["seed"]), _operands(a), a["upstream"])


def _scratch(call: Operator) -> Scratch:
    """An estimate: one layer's gates over the whole sequence, and a packed copy of the weights."""
    a = call.arguments
    gates = math.prod(a["input"].shape[:-1]) * a["weights"][0].shape[0] * a["input"].itemsize
    directions = 2 if a["bidirectional"] else 1
    layers = a["layers"] if "backward" in call.name else 1
    return Scratch(workspaces=(gates * directions * layers + sum(map(nbytes, a["weights"])),))


def _time(call: Operator, setting: Setting) -> list[Kernel]:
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


register("*rnn*", heavy=True)
register("trainprobe::rnn trainprobe::rnn_backward", scratch=_scratch, time=_time)
register("trainprobe::rnn", shape=_shape, values=_values)
register("trainprobe::rnn_backward", shape=_backward_shape, values=_backward_values)
