"""One small model under each of torch's ways of dividing work. It runs on a GPU or on the CPU."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, DEPTH, BATCH = 512, 4, 256

strategy, *options = sys.argv[1:]
kind = "cuda" if torch.cuda.is_available() else "cpu"
if kind == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
size = dist.get_world_size()


def block():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH))


def split_layers(mesh):
    from torch.distributed.tensor import parallel

    for layer in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh, plan)


def shard(mesh):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    policy = CPUOffloadPolicy() if "offload" in options else OffloadPolicy()
    for part in (*model, model):
        fully_shard(part, mesh=mesh, offload_policy=policy)


model = nn.Sequential(*(block() for _ in range(DEPTH)))
if "norm" in options:
    model.append(nn.SyncBatchNorm(WIDTH))
if "unused" in options:
    model[0][0].spare = nn.Parameter(torch.zeros(WIDTH))
mesh_of = dist.device_mesh.init_device_mesh
if strategy in ("ddp", "zero"):
    model = DistributedDataParallel(
        model.to(kind),
        gradient_as_bucket_view="view" in options,
        find_unused_parameters="unused" in options,
        static_graph="static" in options,
    )
    if "compress" in options:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(None, fp16_compress_hook)
elif strategy == "fsdp2":
    shard(mesh_of(kind, (size,)))
elif strategy == "hsdp":
    shard(mesh_of(kind, (2, size // 2), mesh_dim_names=("replicate", "shard")))
elif strategy == "tp":
    split_layers(mesh_of(kind, (size,)))
elif strategy == "2d":
    mesh = mesh_of(kind, (size // 2, 2), mesh_dim_names=("dp", "tp"))
    split_layers(mesh["tp"])
    shard(mesh["dp"])
elif strategy == "fsdp":
    from torch.distributed import fsdp

    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    model = fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.cuda.current_device()
    )

if strategy == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, foreach=True)
else:
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(BATCH, WIDTH, device=kind)).square().mean().backward()
    optimizer.step()

if "save" in options and strategy == "zero":
    optimizer.consolidate_state_dict()
    torch.save(optimizer.state_dict(), "optimizer.pt")
elif "save" in options and strategy == "fsdp":
    torch.save(model.state_dict(), "model.pt")
elif "save" in options:
    from torch.distributed import checkpoint

    checkpoint.save(model.state_dict(), checkpoint_id="sharded")
dist.destroy_process_group()
