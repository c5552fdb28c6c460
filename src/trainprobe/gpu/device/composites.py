"""Composite operators whose C++ asks "is this CUDA?" and would take the CPU's path, and losses."""

from typing import Any

import torch

from trainprobe.gpu.device import backend, values
from trainprobe.gpu.device.card import card

aten = torch.ops.aten


def install() -> None:
    backend.replace_composite("softmax.int", _softmax(aten._softmax.default._op))
    backend.replace_composite("log_softmax.int", _softmax(aten._log_softmax.default._op))
    for name in ("l1_loss", "kl_div"):
        backend.replace_composite(name, _loss(name))
    with_logits = "binary_cross_entropy_with_logits"
    backend.implement(with_logits, _loss(with_logits), backend.KEY)
    # The fused encoder path builds nested tensors, which the virtual GPU does not have.
    torch.backends.mha.set_fastpath_enabled(False)


def _softmax(kernel: Any) -> Any:
    """Only fp16 is widened inside the kernel; any other dtype is copied first."""

    def softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        if x.dtype == torch.float16 and dtype == torch.float32:
            return kernel(x, dim, True)
        return kernel(x if dtype is None else x.to(dtype), dim, False)

    return softmax


def _loss(name: str) -> Any:
    """A loss that is made of plain operators, none of which knows that it is part of one."""

    def loss(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = backend.on_cpu_kernel(backend.find(name), *args, **kwargs)
        is_number = type(result) is torch.Tensor and not result.dim() and not card.real
        if is_number and torch._C._has_storage(result) and not values.is_exact(result):
            values.forget(result)
        return result

    return loss
