"""Operators that mostly move memory. They differ in passes made and in work for each element."""

import math

from trainprobe.gpu.timing.kernels import (
    Kernel,
    Setting,
    count,
    innermost,
    inputs,
    is_channels_last,
    is_dense,
    size,
)
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.units import round_up

_TENSORS_IN_A_LAUNCH = 48  # of a foreach kernel
_WRITE_ONLY = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}
_COSTLY = ("gelu", "silu", "mish", "tanh", "sigmoid", "exp", "log", "erf", "elu", "softplus")


def copy_of(tensor: TensorSpec) -> Kernel:
    """A kernel's own copy of an operand that is in the wrong layout."""
    return Kernel("copy.transposing", 2 * count(tensor) * tensor.itemsize, count(tensor))


def elementwise(call: Operator, setting: Setting) -> list[Kernel]:
    """Also the rule for an operator that has none: every operand passes through memory once."""
    name = call.name.partition("::")[2]
    read, results = inputs(call), [*call.outputs, *call.written]
    moved = size(*read[name in _WRITE_ONLY :], *results)
    widest = max([*results, *read], key=count, default=None)
    if widest is None:
        return [Kernel("elementwise.dense", 0)]
    operands = [t for t in (*read, *results) if t.shape]
    family = "copy" if name in ("copy_", "_to_copy", "clone") else "elementwise"
    if any(count(t) == count(widest) and _crosses(t, widest) for t in operands):
        kind = f"{family}.transposing"
    elif any(count(t) != count(widest) or not _in_step(t, widest) for t in operands):
        kind = "copy.strided" if family == "copy" else "elementwise.broadcast"
    elif len({t.dtype for t in operands if t.itemsize > 1}) > 1:
        kind = f"{family}.converting"
    elif family == "copy":
        kind = "copy.dense"
    else:
        costly = "dropout" in name or any(word in name for word in _COSTLY)
        kind = "elementwise.costly" if costly else "elementwise.dense"
    return [Kernel(kind, moved, count(widest))]


def unmodelled(call: Operator, setting: Setting) -> list[Kernel]:
    return [elementwise(call, setting)[0]._replace(kind="other.operator")]


def _crosses(tensor: TensorSpec, other: TensorSpec) -> bool:
    along = innermost(tensor)
    return (
        along is not None
        and tensor.stride[along] == 1
        and along != innermost(other)
        and (size(tensor) == count(tensor) * tensor.itemsize)
    )


def _in_step(tensor: TensorSpec, other: TensorSpec) -> bool:
    """Whether one flat index serves both, which lets the kernel use vector loads."""
    steps = [[s for n, s in zip(t.shape, t.stride, strict=True) if n > 1] for t in (tensor, other)]
    return steps[0] == steps[1] and is_dense(tensor)


def foreach(call: Operator, setting: Setting) -> list[Kernel]:
    lists = [value for value in call.arguments.values() if isinstance(value, list)]
    launches = max(math.ceil(max(map(len, lists), default=1) / _TENSORS_IN_A_LAUNCH), 1)
    unread = call.written if call.name.endswith(("zero_", "copy_")) else ()
    moved = size(*inputs(call), *call.outputs, *call.written) - size(*unread)
    return [Kernel("optimizer.foreach", moved, launches=launches)]


def reduction(call: Operator, setting: Setting) -> list[Kernel]:
    read = inputs(call)
    x, axes = read[0], call.arguments.get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    along, rank = innermost(x), len(x.shape)
    inner = not axes or along is None or along % rank in [axis % rank for axis in axes]
    kind = "reduction.inner" if inner else "reduction.outer"
    return [Kernel(kind, size(*read, *call.outputs), count(x))]


def batch_norm(call: Operator, setting: Setting) -> list[Kernel]:
    a, backward = call.arguments, "backward" in call.name
    x = a["input"]
    last = is_channels_last(x) or math.prod(x.shape[2:]) == 1
    layout, elements = "last" if last else "planar", float(count(x))
    if not (backward or a.get("training")):
        return [Kernel(f"normalisation.frozen_{layout}", 2 * size(x), elements)]
    if not last:  # one block for each channel
        elements *= round_up(x.shape[1], setting.gpu.sm_count) / max(x.shape[1], 1)
    kind = f"normalisation.batch_{layout}{'_backward' * backward}"
    return [Kernel(kind, (5 if backward else 3) * size(x), elements)]


def row_norm(call: Operator, setting: Setting) -> list[Kernel]:
    """A block of threads takes each row, so short rows leave most of it idle."""
    x, backward = call.arguments["input"], "backward" in call.name
    width = max(math.prod(call.arguments["normalized_shape"]), 1)
    elements = count(x) / width * (width + 512)
    kind = f"normalisation.layer{'_backward' * backward}"
    copies = [copy_of(x)] if innermost(x) not in (-1, None) else []
    return [
        *copies,
        Kernel(kind, (5 if backward else 2) * size(x), elements, launches=1 + backward),
    ]


def group_norm(call: Operator, setting: Setting) -> list[Kernel]:
    x, passes = call.arguments["input"], 5 if "backward" in call.name else 3
    return [Kernel("normalisation.group", passes * size(x), passes * count(x), launches=3)]


def softmax(call: Operator, setting: Setting) -> list[Kernel]:
    """Rows of up to 1024 stay in registers, padded to a power of two. Longer ones are reread."""
    x, moved = inputs(call)[0], size(*inputs(call), *call.outputs)
    width = max(x.shape[call.arguments["dim"]], 1) if x.shape else 1
    if "backward" in call.name:
        return [
            Kernel("softmax.backward", moved + 3 * size(x) * ("log" not in call.name), count(x))
        ]
    if width > 1024:
        return [Kernel("softmax.long", moved, count(x))]
    return [Kernel("softmax.short", moved, count(x) / width * 2 ** math.ceil(math.log2(width)))]


def window(call: Operator, setting: Setting) -> list[Kernel]:
    """Pooling and resampling."""
    result = [*call.outputs, *call.written][0]
    if "backward" in call.name:
        moved = size(*inputs(call), result) - size(call.arguments.get("self") or result)
        return [Kernel("pooling.backward", moved + size(result), count(result))]
    extent = call.arguments.get("kernel_size") or [2]
    taps = math.prod(extent) if len(extent) > 1 else extent[0] ** 2
    return [
        Kernel("pooling.forward", size(*inputs(call), *call.outputs), count(result) * (taps + 4))
    ]


def join(call: Operator, setting: Setting) -> list[Kernel]:
    result = [*call.outputs, *call.written][0]
    return [Kernel("copy.joining", 2 * size(result), count(result))]


def gather(call: Operator, setting: Setting) -> list[Kernel]:
    """Only the chosen part of the first operand is read."""
    results = [*call.outputs, *call.written]
    moved = size(*inputs(call)[1:]) + 2 * size(*results)
    return [Kernel("indexing.gather", moved, sum(map(count, results)))]


def scatter(call: Operator, setting: Setting) -> list[Kernel]:
    """In place, only the chosen part of the first operand is touched."""
    given = inputs(call)[1:] if call.written else inputs(call)
    moved = 2 * size(*given) + size(*call.outputs)
    return [Kernel("indexing.scatter", moved, max(map(count, given), default=0), launches=2)]


def picked_loss(call: Operator, setting: Setting) -> list[Kernel]:
    """nll_loss reads one score for each label. Its gradient is mostly zeros."""
    labels = call.arguments["target"]
    return [Kernel("indexing.gather", 8 * size(labels) + size(*call.outputs), count(labels))]


def sort(call: Operator, setting: Setting) -> list[Kernel]:
    """A radix sort takes one pass for each byte of the key."""
    x = inputs(call)[0]
    moved = x.itemsize * (2 * size(x) + size(*call.outputs))
    return [Kernel("sorting.radix", moved, x.itemsize * count(x), launches=2 * x.itemsize)]
