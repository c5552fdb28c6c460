"""Lets trainprobe look at a tensor's values without the run noticing."""

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card


def peek(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its values on the CPU, unless they are guessed or would take long to compute."""
    if tensor.is_cpu:
        return tensor.detach()
    if not (values.is_exact(tensor) and values.is_cheap(tensor)):
        return None
    on_read, card.on_read = card.on_read, None
    try:
        found, is_exact = values.read(tensor)
    finally:
        card.on_read = on_read
    return found if is_exact else None
