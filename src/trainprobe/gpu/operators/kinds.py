"""Facts about operators that their schemas do not state."""

import math

from trainprobe.records.activity import Operator, TensorSpec

MATRIX_PRODUCTS = {
    f"aten::{name}"
    for base in ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot")
    for name in (base, f"{base}_")
} | {"aten::_addmm_activation", "aten::_grouped_mm", "aten::_scaled_mm", "aten::_int_mm"}

COPIES = {"aten::copy_", "aten::_foreach_copy_"}
MAY_BE_ON_CPU = {"indices", "scalars", "input_lengths", "target_lengths", "batch_sizes"}
UNDECLARED_WRITES = {"aten::native_batch_norm": {"running_mean", "running_var"}}

_HEAVY_WORDS = (
    "convolution", "attention", "batch_norm", "layer_norm", "group_norm", "rms_norm", "rnn",
    "roi_", "deform_conv", "_foreach_", "_fused_",
)  # fmt: skip
_AFFORDABLE_ELEMENTS = 1 << 18
_AFFORDABLE_PRODUCT = 1 << 25  # multiply-adds


def is_heavy(name: str) -> bool:
    """Whether the operator is a layer or an optimizer's update, rather than glue between them."""
    return name in MATRIX_PRODUCTS or any(word in name for word in _HEAVY_WORDS)


def is_opaque(call: Operator, elements: int) -> bool:
    """Whether the fast path declines to compute this call, even from known inputs."""
    if call.name in MATRIX_PRODUCTS and call.outputs:
        # By arithmetic, not size: thin products move coordinates, and shapes depend on those.
        right = [a for a in call.arguments.values() if isinstance(a, TensorSpec)][-1]
        depth = right.shape[-2] if len(right.shape) > 1 else right.shape[0]
        return math.prod(call.outputs[0].shape) * depth > _AFFORDABLE_PRODUCT
    return is_heavy(call.name) and elements > _AFFORDABLE_ELEMENTS
