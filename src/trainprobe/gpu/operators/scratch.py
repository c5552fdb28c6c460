"""Memory that CUDA's kernels take for the length of one call, as functions of shapes.

The rules follow the kernels in aten/src/ATen/native. Left out: cuFFT, cuSOLVER, the deterministic
variants of scatters, and buffers that hold one number for each thread block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainprobe.gpu.operators import kinds, reductions, workspace
from trainprobe.gpu.operators.layouts import is_channels_last, is_dense, is_dense_in, nbytes
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.units import round_up

_INDEX = 8  # bytes
_SORTED_IN_PLACE = 4096  # rows up to this length


@dataclass(frozen=True)
class Scratch:
    """Plans are shared between cards, so what depends on the card is described, not sized."""

    copies: tuple[int, ...] = ()  # of inputs in the wrong layout, made before the outputs
    workspaces: tuple[int, ...] = ()  # made after the outputs
    elastic: tuple[workspace.Convolution, ...] = ()  # one after each of the first outputs
    reduction: reductions.Reduction | None = None  # its buffer comes last
    blas: bool = False


Rule = Callable[[Operator], Scratch]


def needed(call: Operator) -> Scratch | None:
    if call.name in kinds.MATRIX_PRODUCTS:
        return _matrix_product(call)
    rule = _RULES.get(call.name.partition("::")[2])
    found = rule(call) if rule else None
    return None if found == Scratch() else found


def _copies(call: Operator, *names: str, channels_last: bool = False) -> tuple[int, ...]:
    tensors = [call.arguments.get(name) for name in names]
    return tuple(nbytes(t) for t in tensors if t and not is_dense(t, channels_last))


def _result(call: Operator) -> TensorSpec:
    return (call.outputs or call.written)[0]


def _copied_first(*names: str) -> Rule:
    return lambda call: Scratch(_copies(call, *names))


def _copied_later(*names: str) -> Rule:
    """Structured kernels are handed their outputs, and only then make their inputs contiguous."""
    return lambda call: Scratch(workspaces=_copies(call, *names))


def _image(call: Operator) -> Scratch:
    """Pooling and upsampling want their operands dense, in the layout of the result."""
    names, last = ("self", "grad_output"), is_channels_last(_result(call))
    return Scratch(workspaces=_copies(call, *names, channels_last=last))


def _matrix_product(call: Operator) -> Scratch:
    """cuBLAS takes row- or column-major matrices; anything else is copied."""

    def usable(t: TensorSpec) -> bool:
        if len(t.shape) < 2:
            return True
        (rows, columns), (down, across) = t.shape[-2:], t.stride[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))

    operands = [v for k, v in call.arguments.items() if isinstance(v, TensorSpec) and k != "out"]
    return Scratch(workspaces=tuple(nbytes(t) for t in operands[-2:] if not usable(t)), blas=True)


def _convolution(call: Operator) -> Scratch:
    a = call.arguments
    last = is_channels_last(a["input"]) or is_channels_last(a["weight"])
    sums_bias = "output_mask" in a and a["output_mask"][2]
    pixels = [0, *range(2, len(a["input"].shape))]
    return Scratch(
        _copies(call, "input", "weight", "grad_output", channels_last=last),
        elastic=workspace.passes(call, last),
        reduction=reductions.describe(a["grad_output"], pixels) if sums_bias else None,
    )


def _batch_norm(call: Operator) -> Scratch:
    last = is_channels_last(call.arguments["input"])
    return Scratch(_copies(call, "input", "grad_out", channels_last=last))


def _softmax_backward(call: Operator) -> Scratch:
    """CUDA multiplies the gradient by the output first, into a tensor of its own."""
    gradient = call.arguments["grad_output"]
    permuted = all(gradient.stride) and gradient.stride[-1:] > (1,) and not is_dense(gradient)
    return Scratch(workspaces=(nbytes(gradient),) * (1 + permuted))


def _elementwise_loss(call: Operator) -> Scratch:
    """Every element's loss is stored before it is averaged."""
    a = call.arguments
    largest = max(nbytes(a["self"]), nbytes(a["target"]))
    return Scratch(workspaces=(largest,) if a["reduction"] else ())


def _reduction(words: int = 1, converts: bool = False) -> Rule:
    """Only 16-bit floats are widened inside the kernel: `mask.sum()` makes an int64 copy."""

    def rule(call: Operator) -> Scratch:
        x, result = call.arguments["self"], _result(call)
        widened = "float16" in x.dtype and result.dtype.endswith("float32")
        copied = converts and x.dtype != result.dtype and not widened and "complex" not in x.dtype
        return Scratch(
            workspaces=(math.prod(x.shape) * result.itemsize,) if copied else (),
            reduction=reductions.describe(x, call.arguments.get("dim"), words),
        )

    return rule


def _scan(call: Operator) -> Scratch:
    """The input is copied to the result's dtype, and made contiguous."""
    x, result = call.arguments["self"], _result(call)
    return Scratch(workspaces=(nbytes(result),) * ((x.dtype != result.dtype) + (not is_dense(x))))


def _attention_backward(*contiguous: str) -> Rule:
    """An fp32 accumulator for the query's gradient, and ungrouped key and value gradients."""

    def rule(call: Operator) -> Scratch:
        query, key = call.arguments["query"], call.arguments["key"]
        batch, heads, length, size = query.shape
        rows = batch * heads * round_up(length, 128)
        sizes = [4 * rows, 4 * rows * round_up(size, 32 if size <= 128 else 64)]
        if key.shape[1] != heads:
            sizes += [nbytes(key) * heads // key.shape[1]] * 2
        operands = [call.arguments[name] for name in contiguous]
        copies = tuple(nbytes(t) for t in operands if not is_dense_in(t, [0, 2, 1, 3]))
        return Scratch(copies, tuple(sizes))

    return rule


def _efficient_attention(call: Operator) -> Scratch:
    """Wide 16-bit heads do not fit in registers, and are accumulated in fp32."""
    output = call.outputs[0]
    wide = output.shape[-1] > 128 and output.itemsize == 2
    return Scratch(workspaces=(2 * nbytes(output),) if wide else ())


def _radix_sort(x: TensorSpec, dim: int) -> tuple[int, ...]:
    """Starting indices and a second buffer of pairs. A few middling rows are sorted as one."""
    if not x.shape or x.shape[dim] <= _SORTED_IN_PLACE:
        return ()
    count, length, pair = math.prod(x.shape), x.shape[dim], x.itemsize + _INDEX
    turned = () if x.stride[dim] == 1 else (nbytes(x), nbytes(x), _INDEX * count)
    if count == length or length >= 1_000_000:
        return (*turned, _INDEX * length, pair * length)
    if count < 128 * length:
        return (*turned, _INDEX * count, _INDEX * count, nbytes(x), pair * count)
    return (*turned, _INDEX * count, pair * count)


def _sort(call: Operator) -> Scratch:
    return Scratch(workspaces=_radix_sort(call.arguments["self"], call.arguments["dim"]))


def _topk(call: Operator) -> Scratch:
    """Only the chosen values are sorted, into a second pair of results."""
    chosen = _result(call)
    sort = _radix_sort(chosen, call.arguments["dim"]) if call.arguments["sorted"] else ()
    results = (_INDEX * math.prod(chosen.shape), nbytes(chosen)) if sort else ()
    return Scratch(_copies(call, "self"), (*results, *sort))


def _index_put(call: Operator) -> Scratch:
    """To accumulate, as every indexing does in backward, the positions are sorted first."""
    a = call.arguments
    if not a["accumulate"]:
        return Scratch()
    counts = [
        math.prod(a["values"].shape[:1] if index.itemsize == 1 else index.shape)  # or a mask
        for index in a["indices"]
        if index
    ]
    size = _INDEX * min(max(counts, default=0), math.prod(a["values"].shape))
    return Scratch(_copies(call, "self", "values"), (size, size, size, size, 2 * size))


def _embedding_backward(call: Operator) -> Scratch:
    """Above 3072 indices, they are sorted and summed in fp32 by segments of at most ten rows."""
    gradient, count = call.arguments["grad_output"], math.prod(call.arguments["indices"].shape)
    segments = count // 10 + min(count, call.arguments["num_weights"])
    sizes = (*[_INDEX * count] * 3, 4 * segments * gradient.shape[-1]) if count > 3072 else ()
    return Scratch(_copies(call, "grad_output"), sizes)


def _recurrent(call: Operator) -> Scratch:
    """An estimate: one layer's gates over the whole sequence, and a packed copy of the weights."""
    a = call.arguments
    gates = math.prod(a["input"].shape[:-1]) * a["weights"][0].shape[0] * a["input"].itemsize
    directions = 2 if a["bidirectional"] else 1
    layers = a["layers"] if "backward" in call.name else 1
    return Scratch(workspaces=(gates * directions * layers + sum(map(nbytes, a["weights"])),))


_IMAGE_OPERATORS = (
    "max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d",
    "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_nearest3d",
)  # fmt: skip

_RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm,
    "native_group_norm": _copied_first("input"),
    "native_group_norm_backward": _copied_first("input", "grad_out"),
    "native_layer_norm": _copied_first("input"),
    "native_layer_norm_backward": _copied_first("input", "grad_out"),
    "_fused_rms_norm": _copied_first("input"),
    "_fused_rms_norm_backward": _copied_first("input", "grad_out"),
    "_softmax": _copied_later("self"),
    "_log_softmax": _copied_later("self"),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _copied_later("grad_output"),
    "nll_loss2d_forward": _copied_first("self"),
    "_ctc_loss_backward": lambda call: Scratch((nbytes(call.arguments["log_alpha"]),)),
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward("grad_out_"),
    "_scaled_dot_product_flash_attention_backward": _attention_backward("grad_out", "out"),
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward(),
    "sort": _sort,
    "topk": _topk,
    "_index_put_impl_": _index_put,
    "embedding_dense_backward": _embedding_backward,
    "rnn": _recurrent,
    "rnn_backward": _recurrent,
    **{name + end: _image for name in _IMAGE_OPERATORS for end in ("", "_backward")},
    **dict.fromkeys(("upsample_bilinear2d_backward", "upsample_bicubic2d_backward"), _image),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _elementwise_loss),
    **dict.fromkeys(("sum", "nansum", "mean", "prod"), _reduction(converts=True)),
    **dict.fromkeys(("linalg_vector_norm", "amax", "amin"), _reduction()),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _reduction(words=4)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _reduction(words=4)),
    **dict.fromkeys(("cumsum", "cumprod"), _scan),
}
