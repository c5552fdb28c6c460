"""A kernel as an amount of work, and the facts about tensors that decide it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu


class Kernel(NamedTuple):
    """`kind` names a row of constants.toml. What precedes its dot is shown to the user."""

    kind: str
    bytes: float  # read and written
    elements: float = 0.0  # that take ordinary instructions: indexing, conversion, exponentials
    flops: float = 0.0  # on the matrix unit, with padding and idle multiprocessors
    unit: str = "fp32"  # fp64, fp32, tf32, fp16, bf16 or fp8
    useful_flops: float = 0.0
    launches: int = 1


class Setting(NamedTuple):
    """What chooses kernels, apart from the operator."""

    gpu: Gpu
    backend: Mapping[str, bool]

    def unit(self, tensor: TensorSpec, library: str) -> str:
        """Without tensor cores for a dtype, torch accumulates on the fp32 units, even on a P100."""
        gpu, dtype = self.gpu, tensor.dtype
        if dtype == "float32":
            allowed = self.backend.get(f"{library}_tf32", library == "cudnn")
            return "tf32" if allowed and gpu.tf32_tflops else "fp32"
        if dtype == "float16" and gpu.fp16_tflops:
            return "fp16"
        if dtype == "bfloat16" and gpu.bf16_tflops:
            return "bf16"
        if tensor.itemsize == 1 and gpu.fp16_tflops:
            return "fp8"
        return "fp64" if tensor.itemsize >= 8 else "fp32"


def count(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape)


def size(*tensors: TensorSpec) -> int:
    """Bytes in memory, so a broadcast dimension counts once."""
    return sum(
        t.itemsize * math.prod(n if step else min(n, 1) for n, step in _dimensions(t))
        for t in tensors
    )


def inputs(call: Operator) -> list[TensorSpec]:
    return list(_tensors(list(call.arguments.values())))


def innermost(tensor: TensorSpec) -> int | None:
    """The dimension along which memory is closest, counted from the end."""
    steps = [(step, i) for i, (n, step) in enumerate(_dimensions(tensor)) if n > 1 and step]
    return min(steps)[1] - len(tensor.shape) if steps else None


def is_dense(tensor: TensorSpec) -> bool:
    """Whether it fills its memory in some order of dimensions."""
    expected = 1
    for step, n in sorted((step, n) for n, step in _dimensions(tensor) if n > 1):
        if step != expected:
            return False
        expected *= n
    return True


def is_channels_last(tensor: TensorSpec) -> bool:
    rank = len(tensor.shape)
    return rank > 3 and math.prod(tensor.shape[2:]) > 1 and innermost(tensor) == 1 - rank


def _dimensions(tensor: TensorSpec) -> Iterator[tuple[int, int]]:
    return zip(tensor.shape, tensor.stride, strict=True)


def _tensors(value: Any) -> Iterator[TensorSpec]:
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _tensors(item)
