"""The token that a model is taken to choose, when its logits were not computed."""

import functools
from typing import Any

import torch

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.tensors import Layout, buffer_of

_CERTAIN = 100.0


def ordinary(vocabulary: int) -> int:
    """Special tokens, the one that ends a sequence among them, are numbered first or last."""
    return vocabulary // 2


def steer(logits: torch.Tensor, exact: bool) -> None:
    """Noise would sooner or later choose the end of the sequence."""
    layout = Layout.of(logits)
    is_whole = logits.is_contiguous() and layout.nbytes == buffer_of(logits).nbytes
    is_scores = logits.dim() > 1 and logits.is_floating_point()
    if (
        is_whole
        and is_scores
        and 0 < logits.numel() <= values.LIMIT
        and not values.is_exact(logits)
    ):
        values.hold(logits, _peaked(layout), exact=exact)


@functools.lru_cache(maxsize=4)
def _peaked(layout: Layout) -> Any:
    storage = host.zeros(layout.nbytes)
    with host.plain_torch():
        scores = host.view(storage, layout.dtype, layout.shape, layout.stride, 0)
        scores[..., ordinary(layout.shape[-1])] = _CERTAIN
    return storage


def fill(sequences: torch.Tensor, prompt: torch.Tensor | None, vocabulary: int) -> None:
    """Give generated sequences their prompts, and then the ordinary token to the end."""
    with host.plain_torch():
        tokens = torch.full(sequences.shape, ordinary(vocabulary), device="cpu")
        if prompt is not None:
            copies = len(sequences) // len(prompt)
            tokens[:, : prompt.shape[1]] = values.read(prompt)[0].repeat_interleave(copies, 0)
        storage = host.zeros(buffer_of(sequences).nbytes)
        offset = int(sequences.storage_offset())
        host.view(storage, sequences.dtype, sequences.shape, sequences.stride(), offset).copy_(
            tokens
        )
    values.hold(sequences, storage)
