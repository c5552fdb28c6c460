"""Selecting by a mask, whose count of true values decides the size of the result."""

from typing import Any

import torch

from trainprobe.gpu.device import sampling, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.execute import execute
from trainprobe.gpu.device.tensors import MASKS, Layout, new_tensor

aten = torch.ops.aten

_MATERIAL = 0.02  # of the peak


def nonzero(tensor: torch.Tensor) -> torch.Tensor:
    if card.real or tensor.numel() <= values.LIMIT:
        return execute(aten.nonzero.default, tensor)
    if card.on_read is not None:
        card.on_read(tensor)
    shape = sampling.count(values.freeze(tensor), "aten::nonzero"), tensor.dim()
    found = new_tensor(Layout.strided(shape, (tensor.dim(), 1), torch.int64))
    values.forget(found)
    return found


def index(tensor: torch.Tensor, indices: list[Any]) -> torch.Tensor:
    """As on CUDA, masks become indices first. Only they are needed to know the shape."""
    expanded: list[Any] = []
    for each in indices:
        if each is None or each.dtype not in MASKS or each.dim() == 0:
            expanded.append(each)
            continue
        covered = tensor.shape[len(expanded) : len(expanded) + each.dim()]
        if each.shape != covered:
            raise IndexError(
                f"The shape of the mask {list(each.shape)} does not match the shape of the "
                f"indexed tensor {list(tensor.shape)}"
            )
        expanded.extend(each.nonzero().unbind(1))
        if values.is_exact(each) and tensor.nbytes > _MATERIAL * card.ledger.verified:
            card.on_selection()
    return execute(aten.index.Tensor, tensor, expanded)


def masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return index(torch.atleast_1d(tensor), [torch.atleast_1d(mask)])
