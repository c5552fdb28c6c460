"""FSDP2 put into a program from outside, to see what sharding would do to its memory."""

import functools
from typing import Any

import torch
from torch import nn

from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.jobs.parallel import join_ranks, shard
from trainprobe.worker.observe.watcher import Watcher


def shard_models(watcher: Watcher) -> None:
    """Each trainable model is sharded where it would have moved to the GPU."""
    kind = watcher.device.kind
    torch.cuda.set_device(torch.cuda.current_device())

    def shard_or_move(name: str, move: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_new = any(w.requires_grad and w.is_cpu for w in model.parameters())
        if is_new and getattr(torch.empty(0), name)(*args, **kwargs).device.type == kind:
            join_ranks(kind)
            shard(model, kind, None)
        return move(model, *args, **kwargs)

    class Confirming(Listener):
        def step_began(self, optimizer: torch.optim.Optimizer) -> None:
            """An optimizer that was built before the move would hold the old weights."""
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            if not all(hasattr(weight, "to_local") for weight in weights if weight.requires_grad):
                watcher.activity.changed.pop("sharding", None)
                watcher.pacer.stop("its optimizer's weights could not be sharded from outside")
            watcher.activity.changed["sharding"] = "yes"

    for name in ("to", "cuda"):
        watcher.hooks.replace(nn.Module, name, functools.partial(shard_or_move, name))
    watcher.hooks.listen(Confirming())
    ddp: Any = nn.parallel.DistributedDataParallel
    ddp.__new__ = lambda cls, module, *args, **kwargs: _Unreplicated(module)


class _Unreplicated(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
