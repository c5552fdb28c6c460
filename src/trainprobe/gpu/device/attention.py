"""Chooses the attention kernel that the card would, by the rules of ATen's sdp_utils."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import NARROW

aten = torch.ops.aten
_RELEASE = torch.torch_version.TorchVersion(torch.__version__)
_CUDNN_WITH_BUGS = 91500  # and those before it, which torch does not prefer
_USUAL_ORDER = torch._C._get_sdp_priority_order()
_orders: dict[str, list[int]] = {}  # by card


@dataclass
class _Call:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors)

    @property
    def grouped(self) -> bool:
        return self.key.shape[1] != self.query.shape[1]


def install() -> None:
    backend.replace_composite("scaled_dot_product_attention", attend)
    backends: Any = torch.backends.cuda
    native: Any = torch._C
    native._get_sdp_priority_order = _priority
    native._set_sdp_priority_order = lambda order: _orders.update({card.gpu.name: list(order)})
    backends.is_flash_attention_available = lambda: True
    for name, objection in (("flash", _not_flash), ("efficient", _not_efficient)):
        setattr(backends, f"can_use_{name}_attention", _asker(objection))
    backends.can_use_cudnn_attention = _asker(_not_cudnn)


def _asker(objection: Any) -> Any:
    def can_use(p: Any, debug: bool = False) -> bool:
        tensors = p.query, p.key, p.value, p.attn_mask
        call = _Call(*tensors, p.dropout, p.is_causal, None, p.enable_gqa)
        return not (_not_fusable(call) or objection(call))

    return can_use


def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
    call = _Call(*args, **kwargs)
    if len({t.dtype for t in call.tensors}) > 1:
        dtypes = ", ".join(str(t.dtype) for t in call.tensors)
        raise RuntimeError(f"Expected query, key, and value to have the same dtype: {dtypes}")
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        zero = call.query.new_zeros(())
        call.attn_mask = torch.where(call.attn_mask, zero, zero - math.inf)
    order = [SDPBackend(number).name for number in _priority()]
    if "MATH" in order and torch.backends.cuda.math_sdp_enabled():
        order = order[: order.index("MATH")]
    if not order:
        return _math(call)
    fused = {
        "FLASH_ATTENTION": (_not_flash, _flash),
        "EFFICIENT_ATTENTION": (_not_efficient, _efficient),
        "CUDNN_ATTENTION": (_not_cudnn, _cudnn),
    }
    kernels = [fused[name] for name in order if name in fused]
    if not (reason := _not_fusable(call)):
        for objection, kernel in kernels:
            if not objection(call):
                return kernel(call)
        reason = _not_efficient(call)
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError(f"No available kernel. Aborting execution. ({reason})")
    if card.kind == "cuda" and call.query.numel():
        card.warn(
            f"Attention falls back to the math kernel, whose memory grows with the square of "
            f"the length, because {reason}."
        )
    return _math(call)


def _priority() -> list[int]:
    """The order that sdpa_kernel(..., set_priority=True) has set, or else torch's for the card."""
    if card.gpu.name in _orders:
        return _orders[card.gpu.name]
    first = SDPBackend.CUDNN_ATTENTION.value if _cudnn_goes_first() else None
    return sorted(_USUAL_ORDER, key=lambda number: number != first)


def _cudnn_goes_first() -> bool:
    held_back = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    major, minor = card.gpu.capability
    suits = card.gpu.platform == "cuda" and major in (9, 10) and minor in (0, 3)
    return suits and (torch.backends.cudnn.version() or 0) > _CUDNN_WITH_BUGS and not held_back


def _not_fusable(call: _Call) -> str:
    if card.kind != "cuda":
        return "the device has no fused kernel"
    if any(t.dim() != 4 for t in call.tensors):
        return "its inputs are not four-dimensional"
    if any(t.numel() == 0 or (t.stride(-1) != 1 and t.shape[-1] != 1) for t in call.tensors):
        return "the last dimension of its inputs is not contiguous"
    if len({t.shape[0] for t in call.tensors}) > 1 or (call.grouped and not call.enable_gqa):
        return "query and key are broadcast"
    return ""


def _not_flash(call: _Call) -> bool:
    size, capability = call.query.shape[-1], card.gpu.capability
    small_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    too_wide = 192 < size <= 224 or (size > 224 and call.dropout_p > 0)
    return (
        not torch.backends.cuda.flash_sdp_enabled()
        or capability < (8, 0)
        or call.query.dtype not in NARROW
        or call.attn_mask is not None
        or size > 256
        or size != call.value.shape[-1]
        or (call.is_causal and call.query.shape[2] != call.key.shape[2])
        or (call.trains and small_memory and too_wide)
    )


def _not_efficient(call: _Call) -> str:
    dtype, capability = call.query.dtype, card.gpu.capability
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return "the efficient kernel is switched off"
    if dtype == torch.bfloat16 and capability < (8, 0):
        return f"the {card.gpu.title} has no fused kernel for bf16 (it has one for fp16)"
    if dtype not in (*NARROW, torch.float32):
        return f"no fused kernel takes {dtype}"
    if call.grouped and _RELEASE < "2.14":
        return "this torch's efficient kernel does not take grouped queries"
    if dtype in NARROW:
        multiple = 8 if capability >= (7, 0) else 1
    else:
        multiple = 4 if capability >= (8, 0) else 1
    if call.query.shape[-1] % multiple or call.value.shape[-1] % multiple:
        return f"the head size is not a multiple of {multiple}"
    if call.attn_mask is not None and call.attn_mask.dim() and call.attn_mask.stride(-1) != 1:
        return "the last dimension of the mask is not contiguous"
    return ""


def _not_cudnn(call: _Call) -> bool:
    sizes = call.query.shape[-1], call.value.shape[-1]
    wide_allowed = _cudnn_goes_first() and sizes in ((192, 128), (256, 256))
    mask = call.attn_mask
    return (
        not torch.backends.cuda.cudnn_sdp_enabled()
        or card.gpu.capability < (8, 0)
        or call.query.dtype not in NARROW
        or any(size % 8 or (size > 128 and not wide_allowed) for size in sizes)
        or (mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)))
        or call.dropout_p * 16 % 1 != 0
        or call.key.shape[2] == 1
        or torch.are_deterministic_algorithms_enabled()
    )


def _flash(call: _Call) -> torch.Tensor:
    size = call.query.shape[-1]
    tensors = [functional.pad(t, (0, -size % 8)) if size % 8 else t for t in call.tensors]
    scale = size**-0.5 if call.scale is None else call.scale
    kernel = aten._scaled_dot_product_flash_attention
    output = kernel(*tensors, call.dropout_p, call.is_causal, scale=scale)[0]
    return output[..., :size] if size % 8 else output


def _efficient(call: _Call) -> torch.Tensor:
    mask = call.attn_mask
    if mask is not None:
        if any(stride % 8 for stride in mask.stride()[:-1]):
            width = mask.shape[-1]
            mask = functional.pad(mask, (0, 8 - width % 8))[..., :width]
        mask = mask.expand(*call.query.shape[:3], call.key.shape[2])
    options = call.trains, call.dropout_p, call.is_causal
    kernel = aten._scaled_dot_product_efficient_attention
    return kernel(*call.tensors, mask, *options, scale=call.scale)[0]


def _cudnn(call: _Call) -> torch.Tensor:
    options = call.trains, call.dropout_p, call.is_causal
    kernel = aten._scaled_dot_product_cudnn_attention
    return kernel(*call.tensors, call.attn_mask, *options, scale=call.scale)[0]


def _math(call: _Call) -> torch.Tensor:
    options = {"scale": call.scale, "enable_gqa": call.enable_gqa}
    kernel = aten._scaled_dot_product_attention_math
    return kernel(*call.tensors, call.attn_mask, call.dropout_p, call.is_causal, **options)[0]
