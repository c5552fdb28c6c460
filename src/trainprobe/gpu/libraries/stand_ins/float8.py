"""The fp8 products that torchao and others call, which only some cards have."""

import functools
from typing import Any

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute

_SINCE = (8, 9)


def install() -> None:
    for name in ("_scaled_mm", "_scaled_mm_v2"):
        if op := backend.find(name):
            backend.implement(name, functools.partial(_product, op), backend.KEY)


def _product(op: backend.Op, *args: Any, **kwargs: Any) -> Any:
    if card.gpu.capability < _SINCE:
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 "
            "or 8.9"
        )
    return execute(op, *args, **kwargs)
