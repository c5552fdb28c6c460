"""FSDP2 on more cards."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.changes import Flag
from trainprobe.records.trial import Change
from trainprobe.records.world import COLLECTIVE, World

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

_WORLDS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_MACHINE = 8  # GPUs
_SHARDED = ("weights", "gradients", "optimizer_state")


class Sharding(Change):
    def __str__(self) -> str:
        return "Call FSDP2's fully_shard on each block and on the model, and run it under torchrun"

    def for_job(self) -> Change:
        return Flag("--parallel", "fsdp")

    def install(self, watcher: "Watcher") -> None:
        """Each trainable model is sharded where it would have moved to the GPU."""
        import torch
        from torch import nn

        from trainprobe.worker.hooks.listener import Listener
        from trainprobe.worker.jobs.parallel import join_ranks, shard
        from trainprobe.worker.observe.models import weights_of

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
                weights = weights_of(optimizer)
                if not all(
                    hasattr(weight, "to_local") for weight in weights if weight.requires_grad
                ):
                    watcher.activity.changed.pop("sharding", None)
                    watcher.pacer.stop("its optimizer's weights could not be sharded from outside")
                watcher.activity.changed["sharding"] = "yes"

        class Unreplicated(nn.Module):
            def __init__(self, module: nn.Module) -> None:
                super().__init__()
                self.module = module

            def forward(self, *args: Any, **kwargs: Any) -> Any:
                return self.module(*args, **kwargs)

        for name in ("to", "cuda"):
            watcher.hooks.replace(nn.Module, name, functools.partial(shard_or_move, name))
        watcher.hooks.listen(Confirming())
        ddp: Any = nn.parallel.DistributedDataParallel
        ddp.__new__ = lambda cls, module, *args, **kwargs: Unreplicated(module)


def sharding(case: Case) -> Tested | None:
    """FSDP2 on the fewest cards that it fits on. Arithmetic only picks the counts to simulate."""
    fit, activity, world = case.base.fit, case.activity, case.trial.world or World()
    calls = (call.arguments for call in activity.operators if call.name == COLLECTIVE)
    is_sharded = any(call["kind"] == "reduce_scatter" for call in calls)
    whole = sum(fit.breakdown_bytes.get(part, 0) for part in _SHARDED)
    whole += fit.breakdown_bytes.get("temporaries", 0) * (fit.peak_phase == "optimizer")
    rest = (fit.peak_device_bytes or 0) - whole
    whole *= world.size if is_sharded else 1
    counts = sorted({n for n in (world.size, *_WORLDS) if n >= max(world.size + is_sharded, 2)})
    hopeful = [n for n in counts if rest + whole / n < (fit.capacity_bytes or 0)]
    if not activity.optimizers or whole < rest / 4:
        return None
    trial, how = case.trial, "Shard over more cards"
    if not is_sharded:
        change = Sharding().suited(trial.target)
        trial, how = change.apply(trial), str(change)
    for count in hopeful[:3]:
        nproc = world.nproc if count == world.size else min(count, _MACHINE)
        larger = World(nproc, count // nproc, (0,), world.network_bytes_per_second)
        after = assess(case.runner, replace(trial, world=larger, explain_oom=False), case.epochs)
        if after.fit.verdict == "unknown":
            break
        if after.fit.verdict == "fits":
            if Sharding() in trial.changes and "sharding" not in after.activity.changed:
                break
            nodes = f" --nodes {larger.nodes}" * (larger.nodes > 1)
            return Tested(f"{how}: {count} x {fit.gpu} (--nproc {nproc}{nodes}).", after)
    return None


RECIPE = Recipe(sharding, order=60, combines=False)
