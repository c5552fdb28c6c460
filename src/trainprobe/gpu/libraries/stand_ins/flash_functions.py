"""The public functions of FlashAttention 2 and 3, over one pair of operators."""

from typing import Any

import torch
from torch.nn.functional import pad

from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.flash_operator import operator

Tensor = torch.Tensor
_WIDEST_HEAD = 256


def _check(q: Tensor, k: Tensor, v: Tensor, version: int) -> None:
    """The real package's refusals, in its words, since programs and people search for them."""
    narrow = (torch.float16, torch.bfloat16, *[torch.float8_e4m3fn] * (version == 3))
    faults = {
        "q must be on CUDA": q.is_cpu,
        "FlashAttention only supports Ampere GPUs or newer.": card.gpu.capability < (8, 0),
        "CUDA error: no kernel image is available for execution on the device": (
            version == 3 and card.gpu.capability >= (10, 0)
        ),
        "FlashAttention only support fp16 and bf16 data type": q.dtype not in narrow,
        "query and key must have the same dtype": not q.dtype == k.dtype == v.dtype,
        f"FlashAttention forward only supports head dimension at most {_WIDEST_HEAD}": (
            q.shape[-1] > _WIDEST_HEAD
        ),
        "Number of heads in key/value must divide number of heads in query": (
            q.shape[-2] % k.shape[-2] != 0
        ),
    }
    if message := next((text for text, holds in faults.items() if holds), ""):
        raise RuntimeError(message)


def _attend(version: int, a: dict[str, Any]) -> Any:
    """`a` holds the arguments of one of the functions below."""
    q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (a["q"], a["k"], a["v"]))
    _check(q, k, v, version)
    for name in ("block_table", "seqused_q", "seqused_k", "qv"):
        if a.get(name) is not None:
            raise card.refuse(f"it gives FlashAttention {name}, which is not simulated")
    width, (left, right) = v.shape[-1], a["window_size"]
    scale = a["softmax_scale"] or q.shape[-1] ** -0.5
    if extra := -width % 8:
        q, k, v = (pad(t, (0, extra)) for t in (q, k, v))
    out, sums, _ = operator()(
        q, k, v, a.get("cu_seqlens_q"), a.get("cu_seqlens_k"), a.get("alibi_slopes"),
        int(a.get("max_seqlen_q", q.shape[1])), int(a.get("max_seqlen_k", k.shape[1])),
        a.get("dropout_p", 0.0), scale, left, 0 if a["causal"] else right, a["softcap"] or 0.0,
        version,
    )  # fmt: skip
    out = out[..., :width] if extra else out
    if not a["return_attn_probs"]:
        return out
    return (out, sums, None) if version == 2 else (out, sums)


# The signatures are the packages' own: transformers reads them, and programs pass by position.
# fmt: off
class Two:
    @staticmethod
    def flash_attn_func(
        q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None,
        causal: bool = False, window_size: Any = (-1, -1), softcap: float = 0.0,
        alibi_slopes: Any = None, deterministic: bool = False, return_attn_probs: bool = False,
    ) -> Any:
        return _attend(2, locals())

    @staticmethod
    def flash_attn_varlen_func(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: Any = None,
        causal: bool = False, window_size: Any = (-1, -1), softcap: float = 0.0,
        alibi_slopes: Any = None, deterministic: bool = False, return_attn_probs: bool = False,
        block_table: Any = None,
    ) -> Any:
        return _attend(2, locals())

    @staticmethod
    def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
        q, k, v = qkv.unbind(-3)
        return Two.flash_attn_func(q, k, v, *args, **kwargs)

    @staticmethod
    def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
        k, v = kv.unbind(-3)
        return Two.flash_attn_func(q, k, v, *args, **kwargs)

    @staticmethod
    def flash_attn_varlen_qkvpacked_func(
        qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
    ) -> Any:
        q, k, v = qkv.unbind(-3)
        return Two.flash_attn_varlen_func(
            q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
        )

    @staticmethod
    def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
        k, v = kv.unbind(-3)
        return Two.flash_attn_varlen_func(q, k, v, *args, **kwargs)

    @staticmethod
    def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Any:
        raise card.refuse("it uses flash_attn_with_kvcache, which is not simulated")


class Three:
    @staticmethod
    def flash_attn_func(
        q: Tensor, k: Tensor, v: Tensor, softmax_scale: Any = None, causal: bool = False,
        qv: Any = None, q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
        window_size: Any = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
        num_splits: int = 1, pack_gqa: Any = None, deterministic: bool = False, sm_margin: int = 0,
        return_attn_probs: bool = False,
    ) -> Any:
        return _attend(3, locals())

    @staticmethod
    def flash_attn_varlen_func(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, seqused_q: Any = None, seqused_k: Any = None,
        softmax_scale: Any = None, causal: bool = False, qv: Any = None, q_descale: Any = None,
        k_descale: Any = None, v_descale: Any = None, window_size: Any = (-1, -1),
        attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: Any = None,
        deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    ) -> Any:
        return _attend(3, locals())

    @staticmethod
    def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
        q, k, v = qkv.unbind(-3)
        return Three.flash_attn_func(q, k, v, *args, **kwargs)

    flash_attn_with_kvcache = Two.flash_attn_with_kvcache
# fmt: on


class Padding:
    """flash_attn.bert_padding."""

    @staticmethod
    def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor.index_select(0, indices)

    @staticmethod
    def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Any = None) -> Any:
        kept = attention_mask if unused_mask is None else attention_mask + unused_mask
        lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero().flatten()
        starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        rows = hidden_states.flatten(0, 1).index_select(0, indices)
        return rows, indices, starts, int(lengths.max()), attention_mask.sum(-1, dtype=torch.int32)

    @staticmethod
    def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
        padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
        padded[indices] = hidden_states
        return padded.unflatten(0, (batch, seqlen))
