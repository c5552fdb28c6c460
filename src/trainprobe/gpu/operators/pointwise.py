"""Elementwise operators and copies, and what holds for an operator with no rule of its own."""

import functools

from trainprobe.gpu.operators.layouts import (
    count,
    dimensions,
    innermost,
    inputs,
    is_dense_in,
    nbytes,
    result_of,
    size,
)
from trainprobe.gpu.operators.registry import aten, register
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator, TensorSpec


def copy_of(tensor: TensorSpec) -> Kernel:
    """A kernel's own copy of an operand that is in the wrong layout."""
    return Kernel("copy.transposing", 2 * nbytes(tensor), count(tensor))


def elementwise(
    call: Operator, setting: Setting, dense: str = "elementwise.dense", unread: int = 0
) -> list[Kernel]:
    """Every operand passes through memory once. `dense` is the kind when their layouts agree."""
    read, results = inputs(call), [*call.outputs, *call.written]
    widest = max([*results, *read], key=count, default=None)
    if widest is None:
        return [Kernel("elementwise.dense", 0)]
    operands = [t for t in (*read, *results) if t.shape]
    family, kind = dense.partition(".")[0], dense
    if any(count(t) == count(widest) and _crosses(t, widest) for t in operands):
        kind = f"{family}.transposing"
    elif any(count(t) != count(widest) or not _in_step(t, widest) for t in operands):
        kind = "copy.strided" if family == "copy" else "elementwise.broadcast"
    elif len({t.dtype for t in operands if t.itemsize > 1}) > 1:
        kind = f"{family}.converting"
    return [Kernel(kind, size(*read[unread:], *results), count(widest))]


def unmodelled(call: Operator, setting: Setting) -> list[Kernel]:
    return [elementwise(call, setting)[0]._replace(kind="other.operator")]


def _crosses(tensor: TensorSpec, other: TensorSpec) -> bool:
    along = innermost(tensor)
    turned = along is not None and tensor.stride[along] == 1 and along != innermost(other)
    return turned and size(tensor) == nbytes(tensor)


def _in_step(tensor: TensorSpec, other: TensorSpec) -> bool:
    """Whether one flat index serves both, which lets the kernel use vector loads."""
    steps = [[step for n, step in dimensions(t) if n > 1] for t in (tensor, other)]
    order = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.stride[axis])
    return steps[0] == steps[1] and is_dense_in(tensor, [a for a in order if tensor.shape[a]])


def _join(call: Operator, setting: Setting) -> list[Kernel]:
    return [Kernel("copy.joining", 2 * size(result_of(call)), count(result_of(call)))]


_copy = functools.partial(elementwise, dense="copy.dense")
_costly = functools.partial(elementwise, dense="elementwise.costly")
_fill = functools.partial(elementwise, unread=1)

register("aten::* trainprobe::*", time=elementwise)
register("aten::*", floats_shape=False)
register("aten::*range*", floats_shape=True)
register("aten::cat", time=_join)
register("aten::copy_", time=functools.partial(_copy, unread=1), takes_cpu=True)
register(aten("_to_copy clone"), time=_copy)
register(aten("fill_ zero_ normal_ uniform_ bernoulli_ random_"), time=_fill)
# The constants were fitted with all that these match, relu included.
register(aten("*elu* *silu* *mish* *tanh* *sigmoid* *softplus* *dropout*"), time=_costly)
register(aten("*exp* *log* *erf*"), time=_costly)
register(aten("*linalg* *solve* *cholesky* *fft* *dist* _trilinear"), time=unmodelled)
register(aten("add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_"), blends=True)
