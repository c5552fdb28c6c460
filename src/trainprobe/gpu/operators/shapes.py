"""Output shapes where torch's meta kernel is missing, slow, or differs from CUDA's.

A rule takes the call's arguments by name, as meta tensors. NotImplemented defers to torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

Rule = Callable[[dict[str, Any]], Any]
aten = torch.ops.aten


def rule_for(name: str, overload: str) -> Rule | None:
    if overload.endswith("out"):
        return None
    short = name.removeprefix("aten::")
    if short.startswith(("_foreach_", "_fused_", "_amp_foreach")) and short.endswith("_"):
        return lambda a: None
    if short.startswith("_foreach_") and short not in _RULES:
        return None if short in ("_foreach_max", "_foreach_powsum", "_foreach_mm") else _foreach
    return _RULES.get(short)


def _like(tensor: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)


def _foreach(a: dict[str, Any]) -> Any:
    lists = [v for v in a.values() if isinstance(v, list) and isinstance(v[0], torch.Tensor)]
    alike = all(
        x.is_floating_point() and (x.shape, x.dtype) == (y.shape, y.dtype)
        for other in lists
        for x, y in zip(lists[0], other, strict=True)
    )
    if not alike:
        return NotImplemented
    return [x.new_empty_strided(x.shape, x.stride()) for x in lists[0]]


def _foreach_norm(a: dict[str, Any]) -> Any:
    return [x.new_empty((), dtype=a.get("dtype") or x.real.dtype) for x in a["self"]]


def _convolution_format(a: dict[str, Any]) -> torch.memory_format:
    """cuDNN works channels-last if either the input or the weight is."""
    formats = {suggest_memory_format(a["input"]), suggest_memory_format(a["weight"])}
    formats.discard(torch.contiguous_format)
    if not formats or a["input"].dtype == torch.double:
        return torch.contiguous_format
    return formats.pop()


def _convolution(a: dict[str, Any]) -> Any:
    x, weight = a["input"], a["weight"]
    for name in ("weight", "bias"):
        if a[name] is not None and a[name].dtype != x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({a[name].dtype}) should be the same"
            )
    expected = weight.shape[0] if a["transposed"] else weight.shape[1] * a["groups"]
    if x.shape[1] != expected:
        raise RuntimeError(
            f"Given groups={a['groups']}, weight of size {list(weight.shape)}, expected "
            f"input{list(x.shape)} to have {expected} channels, but got {x.shape[1]} instead"
        )
    return _like(aten.convolution(*a.values()), _convolution_format(a))


def _convolution_backward(a: dict[str, Any]) -> Any:
    wanted, memory_format = a["output_mask"], _convolution_format(a)
    return (
        _like(a["input"], memory_format) if wanted[0] else None,
        _like(a["weight"], memory_format) if wanted[1] else None,
        a["weight"].new_empty(a["grad_output"].shape[1]) if wanted[2] else None,
    )


def _statistics(x: torch.Tensor, shape: Any) -> torch.Tensor:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _batch_norm(a: dict[str, Any]) -> Any:
    x = a["input"]
    for name in ("weight", "running_mean"):
        if a[name] is not None and a[name].numel() != x.shape[1]:
            raise RuntimeError(
                f"{name} should contain {x.shape[1]} elements, not {a[name].numel()}"
            )
    channels = x.shape[1]
    return _like(x, suggest_memory_format(x)), _statistics(x, channels), _statistics(x, channels)


def _norm_gradients(a: dict[str, Any], memory_format: torch.memory_format, shape: Any) -> Any:
    x, wanted = a["input"], a["output_mask"]
    source = x if a["weight"] is None else a["weight"]
    rest = [source.new_empty(shape) if flag else None for flag in wanted[1:]]
    return (_like(x, memory_format) if wanted[0] else None, *rest)


def _row_statistics(a: dict[str, Any]) -> torch.Tensor:
    x, normalized = a["input"], a["normalized_shape"]
    if list(x.shape[-len(normalized) :]) != list(normalized):
        raise RuntimeError(
            f"Given normalized_shape={list(normalized)}, expected input with that trailing "
            f"shape, but got input of size {list(x.shape)}"
        )
    return _statistics(x, [*x.shape[: -len(normalized)], *[1] * len(normalized)])


def _layer_norm(a: dict[str, Any]) -> Any:
    return _like(a["input"], torch.contiguous_format), _row_statistics(a), _row_statistics(a)


def _row_norm_backward(a: dict[str, Any]) -> Any:
    return _norm_gradients(a, torch.contiguous_format, a["normalized_shape"])


def _group_norm(a: dict[str, Any]) -> Any:
    """Unlike the CPU's, CUDA's result is contiguous whatever the input's layout."""
    x, groups = a["input"], (a["N"], a["group"])
    return _like(x, torch.contiguous_format), x.new_empty(groups), x.new_empty(groups)


def _softmax(a: dict[str, Any]) -> Any:
    x = a["self"]
    return x.new_empty(x.shape, dtype=torch.float32 if a["half_to_float"] else x.dtype)


def _softmax_backward(a: dict[str, Any]) -> Any:
    return a["output"].new_empty(a["output"].shape, dtype=a["input_dtype"])


def _same_dtypes(a: dict[str, Any]) -> Any:
    """cuBLAS refuses mixed operands, and the meta kernels do not."""
    left, right = [v.dtype for v in a.values() if isinstance(v, torch.Tensor)][-2:]
    if left != right:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {left} and {right}")
    return NotImplemented


def _grouped_mm(a: dict[str, Any]) -> Any:
    """The meta kernel takes only bf16, although CUDA loops over the groups for other dtypes."""
    left, right, offsets = a["self"], a["mat2"], a["offs"]
    groups = [len(left if left.dim() == 3 else offsets)] if left.dim() == right.dim() else []
    shape = [*groups, left.shape[-2], right.shape[-1]]
    return left.new_empty(shape, dtype=a.get("out_dtype") or left.dtype)


_RULES: dict[str, Rule] = {
    "_foreach_norm": _foreach_norm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": lambda a: _norm_gradients(
        a, suggest_memory_format(a["input"]), a["input"].shape[1]
    ),
    "native_group_norm": _group_norm,
    "native_group_norm_backward": lambda a: _norm_gradients(a, torch.contiguous_format, a["C"]),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _row_norm_backward,
    "_fused_rms_norm": lambda a: _layer_norm(a)[:2],
    "_fused_rms_norm_backward": _row_norm_backward,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
    "_grouped_mm": _grouped_mm,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _same_dtypes),
}
