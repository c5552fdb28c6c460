"""The time of bitsandbytes' CUDA kernels, which are recorded by the names of its C functions."""

from trainprobe.gpu.operators.layouts import count, inputs, size
from trainprobe.gpu.operators.products import product
from trainprobe.gpu.operators.registry import register
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def _lookups(call: Operator, setting: Setting) -> list[Kernel]:
    """Each element goes through a table, and every operand through memory once."""
    tensors = [*inputs(call), *call.written]
    return [Kernel("elementwise.costly", size(*tensors), max(map(count, tensors), default=0))]


def _product(call: Operator, setting: Setting) -> list[Kernel]:
    """Rows times a quantised weight, which is read in its packed form."""
    rows, result = inputs(call)[call.arguments["rows"]], call.written[0]
    k, n = rows.shape[-1], result.shape[-1]
    m, moved = count(rows) // k, size(*inputs(call), result)
    if m == 1:
        return [Kernel("matrix_product.vector", moved, n * k, useful_flops=2.0 * n * k)]
    return [product(1, m, n, k, rows, setting)._replace(bytes=moved)]


register("bitsandbytes::*", time=_lookups)
register("bitsandbytes::*gemm*", time=_product)
