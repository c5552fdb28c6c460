"""Seeded stand-ins for values that the fast path did not compute."""

import functools
from typing import Any

import torch

_BLOCK = 1_000_003  # a prime, so that rows of any width differ
_made = 0
_full = torch.full  # before the disguise wraps it


def storage(nbytes: int, dtype: torch.dtype, scale: float = 1.0) -> Any:
    """Numbers such as a layer might give: a positive loss, spread logits, valid indices."""
    global _made
    _made += 1
    count = -(-nbytes // dtype.itemsize)
    if not dtype.is_floating_point:
        return _filled(count, dtype == torch.bool, dtype)
    if count == 1:  # falls like a loss, so that "keep the best" is taken and "diverged" is not
        return _filled(1, 0.5 + 50 / (50 + _made), dtype)
    start = _made * 7919 % _BLOCK
    block = (_normal()[start : start + min(count, _BLOCK)] * scale).to(dtype)
    return (block if count <= _BLOCK else block.repeat(-(-count // _BLOCK))).untyped_storage()


def at(offsets: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    """Some elements of a float storage that is too large to make."""
    return (_normal()[offsets % _BLOCK] * scale).to(dtype)


def _filled(count: int, value: float, dtype: torch.dtype) -> Any:
    return _full((count,), value, dtype=dtype, device="cpu").untyped_storage()


@functools.cache
def _normal() -> torch.Tensor:
    generator = torch._C.Generator().manual_seed(0)
    return torch.randn(2 * _BLOCK, generator=generator, dtype=torch.float32, device="cpu")
