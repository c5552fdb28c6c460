"""Parts of torch's parallel libraries that would look past the one simulated rank."""

import functools
from typing import Any

import torch

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import point, span
from trainprobe.when_imported import when_imported


def install() -> None:
    # DDP's logger would only warn that it has no timer for the device.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]
    _refuse_data_parallel()
    _notice_loads_onto_gpu_0()
    _serve_pinned_maps()
    torch.nn.modules.batchnorm.sync_batch_norm = _SyncBatchNorm  # type: ignore[misc, assignment]
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _gather_state_alone)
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


def _serve_pinned_maps() -> None:
    """DDP's reducer pins its map of used parameters from C++, where no Python patch reaches."""
    build = torch.nn.parallel.DistributedDataParallel.__init__

    def unpinned(size: Any, stride: Any, dtype: Any = None, **options: Any) -> torch.Tensor:
        flat = torch.empty(span(size, stride), dtype=dtype, device="cpu")
        return point(flat, flat.untyped_storage(), 0, size, stride)

    @functools.cache
    def serve() -> None:  # only on demand, since it slows every copy on the CPU
        backend.implement("empty_strided", unpinned, "CPU")
        backend.implement("is_pinned", lambda tensor, device=None: True, "CPU")

    @functools.wraps(build)
    def build_and_serve(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        build(wrapper, *args, **kwargs)
        if wrapper.find_unused_parameters or wrapper.static_graph:
            serve()

    torch.nn.parallel.DistributedDataParallel.__init__ = build_and_serve  # type: ignore[method-assign, assignment]


class _SyncBatchNorm:
    """Its kernels exist only for CUDA. Among ranks that are alike, it is plain batch norm."""

    @staticmethod
    def apply(x: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> torch.Tensor:
        mean, variance, eps, momentum, group, size = rest
        statistics = torch.empty(2 * x.shape[1], dtype=torch.float32, device=x.device)
        gathered = statistics.new_empty(size * len(statistics))
        group._allgather_base(gathered, statistics).wait()
        output = torch.native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)[0]
        if x.requires_grad:
            output.register_hook(lambda _: torch.distributed.all_reduce(statistics, group=group))
        return output


def _gather_state_alone(fsdp: Any) -> None:
    """With use_orig_params, each rank knows only its own part of the optimizer's state."""
    gather = fsdp._optim_state_dict

    def gather_sizes(**given: Any) -> Any:
        if not given.get("use_orig_params"):
            return gather(**given)
        units = fsdp.FullyShardedDataParallel.fsdp_modules(given["model"])
        shards = [unit._flat_param.numel() for unit in units if unit._flat_param is not None]
        largest = max(shards, default=0) * card.world.size
        kept = 0 if given.get("cpu_offload") else 2 * sum(shards)
        kept *= 1 if given.get("shard_state") else card.world.size
        _unit, state = (torch.empty(n, device=card.device) for n in (2 * largest, kept))
        card.assume("FSDP's gathered optimizer state is taken to be two fp32 values for a weight.")
        return {"state": {}, "param_groups": [], "stand_in": state}

    fsdp._optim_state_dict = gather_sizes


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
