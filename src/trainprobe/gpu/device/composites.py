"""Composite operators whose C++ asks "is this CUDA?" and would take the CPU's path."""

from typing import Any

import torch

from trainprobe.gpu.device import backend

aten = torch.ops.aten


def install() -> None:
    backend.replace_composite("softmax.int", _softmax(aten._softmax))
    backend.replace_composite("log_softmax.int", _softmax(aten._log_softmax))
    # The fused encoder path builds nested tensors, which the virtual GPU does not have.
    torch.backends.mha.set_fastpath_enabled(False)


def _softmax(kernel: Any) -> Any:
    """Only fp16 is widened inside the kernel; any other dtype is copied first."""

    def softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        if x.dtype == torch.float16 and dtype == torch.float32:
            return kernel(x, dim, True)
        return kernel(x if dtype is None else x.to(dtype), dim, False)

    return softmax
