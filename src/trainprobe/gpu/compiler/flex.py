"""flex_attention, which only the compiler fuses. Run eagerly, it would store every score."""

import math
from types import ModuleType
from typing import Any

import torch

from trainprobe.gpu.device.card import card
from trainprobe.when_imported import when_imported

aten = torch.ops.aten

MODULE = "torch.nn.attention.flex_attention"


def install() -> None:
    when_imported(MODULE, _fuse)


def _fuse(module: ModuleType) -> None:
    unfused = module.flex_attention_hop

    def attend(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        if card.real or not card.compiles or query.is_cpu:
            return unfused(query, key, value, *rest)
        card.assume(
            "flex_attention is taken to be compiled, and costed as fused attention without a mask."
        )
        if query.shape[1] == key.shape[1]:
            fused = aten._scaled_dot_product_efficient_attention(query, key, value, None, True)
        else:
            fused = aten._scaled_dot_product_flash_attention(query, key, value)
        statistics = fused[1][..., : query.shape[2]] / math.log(2)
        return fused[0], statistics, statistics

    module.flex_attention_hop = attend  # type: ignore[attr-defined]
