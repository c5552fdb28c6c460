"""A kernel as an amount of work."""

from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.records.activity import TensorSpec
from trainprobe.records.gpu import Gpu


class Kernel(NamedTuple):
    """`kind` names a row of constants.toml. What precedes its dot is shown to the user."""

    kind: str
    bytes: float  # read and written
    elements: float = 0.0  # that take ordinary instructions: indexing, conversion, exponentials
    flops: float = 0.0  # on the matrix unit, with padding and idle multiprocessors
    unit: str = "fp32"  # fp64, fp32, tf32, fp16, bf16, fp8 or int8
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
        if dtype.startswith("float8") and gpu.fp16_tflops:
            return "fp8"
        if tensor.itemsize == 1 and gpu.fp16_tflops and gpu.capability >= (7, 5):
            return "int8"
        return "fp64" if tensor.itemsize >= 8 else "fp32"
