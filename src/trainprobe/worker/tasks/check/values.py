"""Small measurements of tensors."""

import ctypes
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from trainprobe.records.check_trials import Mark
from trainprobe.worker.devices.base import local_part

NARROW = (torch.float16, torch.bfloat16)
_SAMPLE = 32


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, as an ordinary tensor outside the graph."""
    tensor = local_part(tensor).detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def flaw(tensor: torch.Tensor) -> str:
    """What is not finite in it: "NaN", "inf", or nothing."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return ""
    tensor = dense(tensor)
    # A sum needs no tensor of flags, and nearly always settles it.
    if tensor.dtype.itemsize < 2 or (not tensor.is_complex() and math.isfinite(_sum(tensor))):
        return ""
    return "NaN" if tensor.isnan().any() else "inf" if tensor.isinf().any() else ""


def _sum(tensor: torch.Tensor) -> float:
    return tensor.sum(dtype=torch.float32).item()


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude."""
    return float(dense(tensor).abs().max()) if tensor.numel() else 0.0


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference; infinite if the shapes, or the places that are not finite, differ."""
    if ours.shape != theirs.shape:
        return math.inf
    a, b = _wide(ours), _wide(theirs)
    same = (a == b) | (a.isnan() & b.isnan())
    return largest((a - b).masked_fill(same, 0).nan_to_num(math.inf, math.inf, math.inf))


def magnitude(tensor: torch.Tensor) -> float:
    """The largest magnitude among ordinary values, which leaves out masked logits."""
    sizes = _wide(tensor).abs()
    return largest(sizes[sizes < 1e8])


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    tensor = dense(tensor).cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def mark(value: Any) -> Mark:
    if not isinstance(value, torch.Tensor):
        return Mark(0, repr(value), (value,) if isinstance(value, float) else ())
    if torch.nn.parameter.is_lazy(value):
        return Mark(0, "uninitialised")
    flat = dense(value).cpu().contiguous().flatten()
    digest = zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))
    sample: list[float] = []
    if flat.is_floating_point() and flat.numel():
        sample = flat[:: max(len(flat) // _SAMPLE, 1) | 1].double().tolist()
    return Mark(digest, f"{dtype_name(value.dtype)} {list(value.shape)}", tuple(sample))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def shape_text(found: Mapping[str, torch.Tensor]) -> str:
    """The shape of the first tensor, as in 16x512."""
    first = next((tensor for tensor in found.values() if tensor.dim()), None)
    return "" if first is None else "x".join(map(str, first.shape))


def finite_or_none(number: float) -> float | None:
    return number if math.isfinite(number) else None


def brief(error: BaseException) -> str:
    """The first line of an error's root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {line.strip()[:240]}".rstrip(": .")
