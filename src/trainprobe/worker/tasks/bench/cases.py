"""The built-in cases. Other tools implement the same ones, so their shapes never change."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder1, self.encoder2 = _conv(3, 32), _conv(32, 64)
        self.bottleneck = _conv(64, 64)
        self.decoder2, self.decoder1 = _conv(128, 32), _conv(64, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip1 = self.encoder1(x).relu()
        skip2 = self.encoder2(functional.max_pool2d(skip1, 2)).relu()
        x = self.bottleneck(functional.max_pool2d(skip2, 2)).relu()
        x = self.decoder2(self._join(x, skip2)).relu()
        return self.decoder1(self._join(x, skip1))

    @staticmethod
    def _join(x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return torch.cat([functional.interpolate(x, scale_factor=2, mode="nearest"), skip], dim=1)


class Attention(nn.Module):
    def __init__(self, width: int = 512, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.out(mixed.transpose(1, 2).flatten(2))


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batch_sizes: tuple[int, ...]  # the CPU takes only the first


BUILT_IN = {
    "conv64": Case(lambda: _conv(64, 64), (64, 56, 56), (1, 32)),
    "unet128": Case(UNet, (3, 128, 128), (1, 16)),
    "matmul": Case(lambda: nn.Linear(1024, 1024, bias=False), (1024, 1024), (1, 16)),
    "attention": Case(Attention, (512, 512), (1, 16)),
}
