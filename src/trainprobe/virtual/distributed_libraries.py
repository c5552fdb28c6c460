"""Parts of torch's parallel libraries that would look past the one simulated rank."""

import functools
from typing import Any

import torch

from trainprobe.virtual.card import card
from trainprobe.when_imported import when_imported


def install() -> None:
    # DDP's logger would only warn that it has no timer for the device.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]
    _refuse_data_parallel()
    _notice_loads_onto_gpu_0()
    for name in ("_random", "_dispatch"):
        when_imported(f"torch.distributed.tensor.{name}", _use_plain_generator)
    when_imported("torch.distributed.checkpoint.default_planner", _accept_one_ranks_shards)
    when_imported("torch.distributed.optim.zero_redundancy_optimizer", _consolidate_alone)


def _refuse_data_parallel() -> None:
    forward = torch.nn.DataParallel.forward

    @functools.wraps(forward)
    def forward_on_one(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) > 1:
            raise card.refuse(
                "nn.DataParallel copies the model to several GPUs from one process, and only one "
                "is simulated; DistributedDataParallel can be simulated"
            )
        return forward(wrapper, *args, **kwargs)

    torch.nn.DataParallel.forward = forward_on_one  # type: ignore[method-assign, assignment]


def _notice_loads_onto_gpu_0() -> None:
    """Without map_location, every rank restores tensors to the GPU that saved them."""
    choose = torch.serialization._get_restore_location

    def choose_and_notice(map_location: Any) -> Any:
        restore = choose(map_location)

        def restore_in_place(storage: Any, location: str) -> Any:
            if location == "cuda:0":
                card.strayed("torch.load has no map_location", storage.nbytes())
            return restore(storage, location)

        return restore_in_place if map_location is None and card.count > 1 else restore

    torch.serialization._get_restore_location = choose_and_notice


def _use_plain_generator(module: Any) -> None:
    """DTensor moves the offset of CUDA's generator for each shard. Ours has no offset."""
    module.is_rng_supported_mesh = lambda mesh: False


def _accept_one_ranks_shards(planner: Any) -> None:
    """A sharded checkpoint is checked for gaps, and the other ranks' shards are all gaps."""
    validate = planner._validate_global_plan
    planner._validate_global_plan = lambda plans, metadata: validate([], type(metadata)({}))


def _consolidate_alone(zero: Any) -> None:
    """The other ranks' state passes through the GPU one shard at a time, as bytes and tensors."""

    def consolidate_state_dict(optimizer: Any, to: int = 0) -> None:
        own = optimizer.optim.state_dict()
        tensors = [value for state in own["state"].values() for value in state.values()]
        nbytes = sum(value.nbytes for value in tensors if isinstance(value, torch.Tensor))
        passing = [torch.empty(nbytes, dtype=torch.uint8, device=card.device) for _ in range(2)]
        del passing
        shards = [
            {
                "state": {},
                "param_groups": [{**g, "params": list(range(len(g["params"])))} for g in groups],
            }
            for groups in optimizer._partition_parameters()
        ]
        shards[optimizer.rank] = zero._recursive_copy_to_device(own, True, torch.device("cpu"))
        optimizer._all_state_dicts = shards if optimizer.rank == to else []

    zero.ZeroRedundancyOptimizer.consolidate_state_dict = consolidate_state_dict
