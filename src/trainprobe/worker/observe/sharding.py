"""What distributed weights say about how the ranks divide the work."""

import sys
from typing import Any

from torch import nn


def tensor_parallel_size(model: nn.Module) -> int:
    """How many ranks work on one batch. Their axis is the last of a weight's mesh."""
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    is_fsdp = any(isinstance(module, fsdp_module) for module in model.modules())
    weights: list[Any] = [w for w in model.parameters() if hasattr(w, "device_mesh")]
    sizes = [
        weight.device_mesh.size(weight.device_mesh.ndim - 1)
        for weight in weights
        # FSDP's own axes come first: one that shards, perhaps after one that replicates.
        if not is_fsdp or not all(axis.is_replicate() for axis in weight.placements[:-1])
    ]
    return max(sizes, default=1)
