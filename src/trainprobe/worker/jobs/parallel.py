"""Running a job as one of several ranks: DDP or FSDP2."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainprobe.worker.jobs.checkpointing import repeated_blocks
from trainprobe.worker.jobs.flags import Flags


class Replica(DistributedDataParallel):
    """A Job's own loss may use the model's attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)


def distribute(model: nn.Module, flags: Flags, kind: str, dtype: torch.dtype | None) -> nn.Module:
    """The model on this rank's device. `dtype` is the one that autocast computes in."""
    local_rank = join_ranks(kind)
    if flags.parallel == "fsdp":
        return shard(model, kind, dtype)
    model.to(kind)
    if flags.inference:
        return model
    return Replica(model, device_ids=[local_rank] if kind == "cuda" else None)


def join_ranks(kind: str) -> int:
    """Take this rank's device and join the default group. Returns the local rank."""
    local_rank = int(os.environ["LOCAL_RANK"])
    if kind == "cuda":
        torch.cuda.set_device(local_rank)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    return local_rank


def accumulating(model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """DDP averages the gradients only in the last backward pass of a step. Its forward decides."""
    return model.no_sync() if isinstance(model, Replica) and not is_last else nullcontext()


def shard(model: nn.Module, kind: str, dtype: torch.dtype | None) -> nn.Module:
    """Each block moves to the device as it is sharded, so the whole model is never there."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(kind, (dist.get_world_size(),))
    # Running statistics stay in fp32, and batch norm wants its weights to match them.
    has_statistics = any(getattr(m, "running_mean", None) is not None for m in model.modules())
    policy = MixedPrecisionPolicy()
    if dtype == torch.bfloat16 and not has_statistics:
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for part in (*repeated_blocks(model), model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model
