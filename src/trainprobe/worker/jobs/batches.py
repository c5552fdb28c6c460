"""Moving a batch of any nesting to the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainprobe.worker.nesting import mapped

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Noise:
    """A random tensor that `move` draws on the device, so a large batch costs the host nothing."""

    shape: tuple[int, ...]
    classes: int | None = None  # integers below this; otherwise normal floats
    dtype: torch.dtype | None = None  # of the floats, unless `move` is given one


def move(
    batch: Any, device: str, dtype: torch.dtype | None = None, channels_last: bool = False
) -> Any:
    """The same nesting on `device`. `dtype` and `channels_last` apply to floats only."""

    def layout(rank: int) -> dict[str, Any]:
        wanted = channels_last and rank in CHANNELS_LAST
        return {"memory_format": CHANNELS_LAST[rank]} if wanted else {}

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Noise):
            if leaf.classes is not None:
                return torch.randint(leaf.classes, leaf.shape, device=device)
            options = {"dtype": dtype or leaf.dtype, **layout(len(leaf.shape))}
            return torch.empty(leaf.shape, device=device, **options).normal_()
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            return leaf.to(device=device, dtype=dtype or leaf.dtype, **layout(leaf.dim()))
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return mapped(place, batch, is_movable)


def is_movable(value: Any) -> bool:
    """Whether it goes between devices as a whole, as tensors, packed sequences and graphs do."""
    return isinstance(value, Noise) or (hasattr(value, "to") and not isinstance(value, Mapping))
