"""Memory that CUDA's kernels take for the length of one call, as functions of shapes.

Scratch inside reductions, scans, cuFFT and cuSOLVER is left out: it is small beside the operands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainprobe.data.activity import Operator, TensorSpec
from trainprobe.virtual import kinds


@dataclass(frozen=True)
class Scratch:
    copies: tuple[int, ...] = ()  # of inputs in the wrong layout, made before the outputs
    workspaces: tuple[int, ...] = ()  # made after the outputs
    elastic: tuple[int, ...] = ()  # one after another; the kernel makes do with less
    blas: bool = False


def needed(call: Operator) -> Scratch | None:
    if call.name in kinds.MATRIX_PRODUCTS:
        return _matrix_product(call)
    rule = _RULES.get(call.name.partition("::")[2])
    found = rule(call) if rule else None
    return None if found == Scratch() else found


def nbytes(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * tensor.itemsize


def is_dense(tensor: TensorSpec, channels_last: bool = False) -> bool:
    order = list(range(len(tensor.shape)))
    if channels_last:
        order = [0, *order[2:], 1]
    expected = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride[axis] != expected:
            return False
        expected *= tensor.shape[axis]
    return True


def _copies(call: Operator, *names: str, channels_last: bool = False) -> tuple[int, ...]:
    tensors = [call.arguments.get(name) for name in names]
    return tuple(nbytes(t) for t in tensors if t and not is_dense(t, channels_last))


def _contiguous(*names: str) -> Callable[[Operator], Scratch]:
    return lambda call: Scratch(_copies(call, *names))


def _works_channels_last(*tensors: TensorSpec) -> bool:
    return any(len(t.shape) > 3 and not is_dense(t) and is_dense(t, True) for t in tensors)


def _matrix_product(call: Operator) -> Scratch:
    """cuBLAS takes row- or column-major matrices; anything else is copied."""

    def usable(t: TensorSpec) -> bool:
        if len(t.shape) < 2:
            return True
        (rows, columns), (down, across) = t.shape[-2:], t.stride[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))

    operands = [a for a in call.arguments.values() if isinstance(a, TensorSpec)][-2:]
    return Scratch(tuple(nbytes(t) for t in operands if not usable(t)), blas=True)


def _convolution(call: Operator) -> Scratch:
    a = call.arguments
    last = _works_channels_last(a["input"], a["weight"])
    return Scratch(_copies(call, "input", "weight", "grad_output", channels_last=last))


def _batch_norm(call: Operator) -> Scratch:
    last = _works_channels_last(call.arguments["input"])
    return Scratch(_copies(call, "input", "grad_out", channels_last=last))


def _softmax_backward(call: Operator) -> Scratch:
    """CUDA multiplies the gradient by the output first, into a tensor of its own."""
    return Scratch((nbytes(call.arguments["output"]),))


def _attention_backward(call: Operator) -> Scratch:
    """An fp32 accumulator for the query's gradient, and ungrouped key and value gradients."""
    query, key = call.arguments["query"], call.arguments["key"]
    batch, heads, length, size = query.shape
    rows = batch * heads * _round_up(length, 128)
    sizes = [4 * rows, 4 * rows * _round_up(size, 32 if size <= 128 else 64)]
    if key.shape[1] != heads:
        sizes += [nbytes(key) * heads // key.shape[1]] * 2
    return Scratch(workspaces=tuple(sizes))


def _efficient_attention(call: Operator) -> Scratch:
    """Wide 16-bit heads do not fit in registers, and are accumulated in fp32."""
    output = call.outputs[0]
    wide = output.shape[-1] > 128 and output.itemsize == 2
    return Scratch(workspaces=(2 * nbytes(output),) if wide else ())


def _sort(call: Operator) -> Scratch:
    """Long rows go through a radix sort, which needs a second buffer for keys and for indices."""
    x = call.arguments["self"]
    if not x.shape or x.shape[call.arguments["dim"]] <= 4096:
        return Scratch()
    return Scratch(workspaces=(nbytes(x), 16 * math.prod(x.shape)))


def _embedding_backward(call: Operator) -> Scratch:
    """Above 3072 indices, they are sorted and summed in fp32 by segments of at most ten rows."""
    gradient, count = call.arguments["grad_output"], math.prod(call.arguments["indices"].shape)
    segments = count // 10 + min(count, call.arguments["num_weights"])
    sizes = (24 * count, 4 * segments * gradient.shape[-1]) if count > 3072 else ()
    return Scratch(_copies(call, "grad_output"), sizes)


def _recurrent(call: Operator) -> Scratch:
    """An estimate: one layer's gates over the whole sequence, and a packed copy of the weights."""
    a = call.arguments
    gates = math.prod(a["input"].shape[:-1]) * a["weights"][0].shape[0] * a["input"].itemsize
    directions = 2 if a["bidirectional"] else 1
    layers = a["layers"] if "backward" in call.name else 1
    return Scratch(workspaces=(gates * directions * layers + sum(map(nbytes, a["weights"])),))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


_RULES: dict[str, Callable[[Operator], Scratch]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm,
    "native_layer_norm": _contiguous("input"),
    "native_layer_norm_backward": _contiguous("input", "grad_out"),
    "_fused_rms_norm": _contiguous("input"),
    "_fused_rms_norm_backward": _contiguous("input", "grad_out"),
    "_softmax": _contiguous("self"),
    "_log_softmax": _contiguous("self"),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _contiguous("grad_output"),
    "nll_loss2d_forward": _contiguous("self"),
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "sort": _sort,
    "embedding_dense_backward": _embedding_backward,
    "rnn": _recurrent,
    "rnn_backward": _recurrent,
}
