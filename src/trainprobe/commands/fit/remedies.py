"""What might make a run fit. Each remedy is a function in REMEDIES that simulates its change."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainprobe.commands.batch.command import cannot_shrink
from trainprobe.commands.fit.knobs import Knob, batch_knobs
from trainprobe.commands.options.placeholder import with_flag
from trainprobe.commands.search.search import Limits, search
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.gpu.catalogue.cards import all_gpus
from trainprobe.records.activity import Activity
from trainprobe.records.trial import Trial
from trainprobe.records.world import COLLECTIVE, World
from trainprobe.runner.runner import Runner
from trainprobe.worker.jobs.flags import library_of, parse_flags

_WORTHWHILE = 0.97  # of the old peak, for a change that does not improve the verdict
_NEAR_PEAK = 0.9
_FRAGMENTED = 0.03
_CARDS = 4
_WORLDS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_MACHINE = 8  # GPUs
_SHARDED = ("weights", "gradients", "optimizer_state")
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first set wins


@dataclass
class Tested:
    change: str  # what the user is to do
    assessment: Assessment


@dataclass
class Case:
    """A simulated run that needs help."""

    runner: Runner
    base: Assessment
    epochs: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def trial(self) -> Trial:
        return self.base.trial

    @property
    def activity(self) -> Activity:
        return self.base.activity

    def test(self, trial: Trial, change: str = "") -> Tested | None:
        """None if the changed program fails, or is no better off."""
        after = assess(self.runner, trial, self.epochs)
        old, new = self.base.fit, after.fit
        if new.verdict == "unknown":
            return None
        gain = old.severity - new.severity
        before, now = old.peak_device_bytes, new.peak_device_bytes
        smaller = before and now and now < _WORTHWHILE * before
        return Tested(change, after) if gain > 0 or (gain == 0 and smaller) else None

    def changed(self, change: str) -> Trial:
        return replace(self.trial, changes=(*self.trial.changes, change))


def expandable_segments(case: Case) -> Tested | None:
    fit = case.base.fit
    if fit.breakdown_bytes.get("fragmentation", 0) <= _FRAGMENTED * (fit.peak_device_bytes or 0):
        return None
    inherited = {**os.environ, **case.trial.environment}
    name = next((n for n in _ALLOCATOR_VARIABLES if n in inherited), _ALLOCATOR_VARIABLES[0])
    others = [o for o in inherited.get(name, "").split(",") if o and "expandable" not in o]
    value = ",".join([*others, "expandable_segments:True"])
    trial = replace(case.trial, environment={**case.trial.environment, name: value})
    return case.test(trial, f"Run with {name}={value} in the environment.")


def leaner_optimizer(case: Case) -> Tested | None:
    """The default, foreach, holds temporaries for all parameters at once."""
    fit = case.base.fit
    step = max((p.peak_bytes for p in fit.phases if p.name == "optimizer step"), default=0)
    if step <= _NEAR_PEAK * (fit.peak_allocated_bytes or 0):
        return None
    for implementation, argument in (("fused", "fused=True"), ("for-loop", "foreach=False")):
        tested = case.test(case.changed(f"optimizer {implementation}"))
        if tested and (name := tested.assessment.activity.changed.get("optimizer")):
            tested.change = f"Build {name} with {argument}."
            if case.trial.target.kind == "job":
                flag = f"--optimizer-impl {implementation}"
                own = f"Pass {flag}, or build the Job's own optimizer with {argument}."
                tested.change = f"Pass {flag}." if library_of(case.trial.target.name) else own
            return tested
    return None


def mixed_precision(case: Case) -> Tested | None:
    outputs = (spec for operator in case.activity.operators for spec in operator.outputs)
    if any(spec.dtype in ("float16", "bfloat16") for spec in outputs):
        return None
    trial = case.trial
    native = trial.gpu is not None and trial.gpu.capability >= (8, 0)
    name, dtype = ("bf16", "bfloat16") if native else ("fp16", "float16")
    if trial.target.kind == "job":
        target = with_flag(trial.target, "--precision", name)
        return case.test(replace(trial, target=target), f"Pass --precision {name}.")
    change = f'Run the model and the loss under torch.autocast("cuda", torch.{dtype})'
    change += "." if native or not case.activity.optimizers else ", with a GradScaler."
    return case.test(case.changed(f"autocast {dtype}"), change)


def checkpointing(case: Case) -> Tested | None:
    if not case.activity.backwards:
        return None
    tested = case.test(case.changed("checkpointing"))
    if not tested or not (how := tested.assessment.activity.changed.get("checkpointing")):
        return None
    tested.change = "Pass --checkpointing." if case.trial.target.kind == "job" else how
    return tested


def smaller_batch(case: Case) -> Tested | None:
    old = case.base.fit
    for knob in batch_knobs(case.trial, case.activity):
        if knob.size <= 1:
            if old.batch_size == 1:
                return None
            continue
        effective = knob.size + knob.size % 2  # an odd size has few divisors, or none
        limits = Limits(max=knob.size - 1, effective=effective)
        found = search(
            case.runner,
            case.trial,
            limits,
            epochs=case.epochs,
            resize=knob.turn,
            known=(knob.size, case.base),
        )
        if found.size and found.chosen:
            return Tested(_batch_wording(case, knob, found.size, effective), found.chosen)
        size = found.obstacle or 0
        fit = found.assessments[size].fit
        if found.limited_by == "memory" and fit.batch_size != old.batch_size:
            case.notes.append(f"A smaller batch cannot make it fit: {cannot_shrink(size, fit)}")
            return None
    case.notes.append(
        "No smaller batch could be tested. Mark the size with {batch} and run `trainprobe batch`."
    )
    return None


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
    if not is_sharded and trial.target.kind == "job":
        trial = replace(trial, target=with_flag(trial.target, "--parallel", "fsdp"))
        how = "Pass --parallel fsdp"
    elif not is_sharded:
        trial = case.changed("sharding")
        how = "Call FSDP2's fully_shard on each block and on the model, and run it under torchrun"
    for count in hopeful[:3]:
        nproc = world.nproc if count == world.size else min(count, _MACHINE)
        larger = World(nproc, count // nproc, (0,), world.network_bytes_per_second)
        after = assess(case.runner, replace(trial, world=larger, explain_oom=False), case.epochs)
        if after.fit.verdict == "unknown":
            break
        if after.fit.verdict == "fits":
            if "sharding" in trial.changes and "sharding" not in after.activity.changed:
                break
            nodes = f" --nodes {larger.nodes}" * (larger.nodes > 1)
            return Tested(f"{how}: {count} x {fit.gpu} (--nproc {nproc}{nodes}).", after)
    return None


def larger_card(case: Case) -> Tested | None:
    fit = case.base.fit
    least = max(fit.peak_device_bytes or 0, fit.capacity_bytes or 0)
    cards = sorted(all_gpus(), key=lambda gpu: gpu.memory_bytes)
    for _ in range(_CARDS):
        if (gpu := next((card for card in cards if card.memory_bytes > least), None)) is None:
            break
        trial = replace(case.trial, gpu=gpu, memory_bytes=None, explain_oom=False)
        after = assess(case.runner, trial, case.epochs)
        if after.fit.verdict == "fits":
            return Tested(f"Use {gpu.name}, the smallest listed card that it fits on.", after)
        least = round(gpu.memory_bytes * 1.01)  # cards of one size differ by a few megabytes
    return None


def _batch_wording(case: Case, knob: Knob, size: int, effective: int) -> str:
    text, steps = knob.wording.replace("{batch}", str(size)), effective // size
    activity, target = case.activity, case.trial.target
    if not (activity.optimizers or activity.backwards):
        return f"{text}."
    if target.kind == "job":
        text += f" --accumulate {steps * parse_flags(target.args, target.name).accumulate}"
    elif activity.updates and activity.backwards >= 2 * activity.updates:
        text += f", and accumulate gradients over {steps} times as many batches"
    else:
        text += f", and accumulate gradients over {steps} batches"
    return text + (f" ({effective} samples, not {knob.size})." if effective != knob.size else ".")


# From the least intrusive. They are combined in this order when none is enough alone.
REMEDIES: list[tuple[str, Callable[[Case], Tested | None]]] = [
    ("expandable-segments", expandable_segments),
    ("optimizer", leaner_optimizer),
    ("mixed-precision", mixed_precision),
    ("checkpointing", checkpointing),
    ("smaller-batch", smaller_batch),
    ("sharding", sharding),
    ("larger-card", larger_card),
]
