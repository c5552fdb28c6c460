"""torch.compile, whose fused kernels keep fewer tensors for the backward pass."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.trial import Change

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

_TRITON_SINCE = (7, 0)
_MANY_SHAPES = 16  # a transformer has about ten, and a ResNet over twenty
_LARGEST_SAVING = 0.6  # of the activations. Analysing takes seconds, so hopeless cases are spared


class Compiling(Change):
    def __str__(self) -> str:
        return "Compile the model"

    def install(self, watcher: "Watcher") -> None:
        from torch import nn

        from trainprobe.worker.changes.models import around_models

        seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
            if model not in seen:
                seen.add(model)
                is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel)
                inner: Any = model.module if is_wrapper else model
                inner.compile()
                watcher.activity.changed.setdefault("compiled", type(inner).__name__)
            return forward()

        around_models(watcher, call)


def _may_help(case: Case) -> bool:
    fit, gpu = case.base.fit, case.trial.gpu
    if gpu is None or gpu.platform != "cuda" or gpu.count > 1 or gpu.capability < _TRITON_SINCE:
        return False
    if case.activity.compiled_calls or case.activity.uncompiled or case.trial.values == "real":
        return False
    parts = fit.breakdown_bytes
    movable = sum(parts.get(name, 0) for name in ("activations", "temporaries", "fragmentation"))
    return (fit.peak_device_bytes or 0) - _LARGEST_SAVING * movable <= (fit.capacity_bytes or 0)


def _is_slow(case: Case) -> bool:
    """Blocks that repeat are analysed once, so the cost follows the shapes of the weights."""
    shapes = {each.requested for each in case.activity.allocations if each.role == "weights"}
    return _may_help(case) and len(shapes) > _MANY_SHAPES


def compiling(case: Case) -> Tested | None:
    if not _may_help(case):
        return None
    # It is combined with nothing, so a run that still fails has nothing more to tell.
    once = replace(case.base, trial=replace(case.trial, explain_oom=False))
    tested = replace(case, base=once).test(Compiling())
    if not tested or tested.assessment.activity.uncompiled:
        return None
    if not (model := tested.assessment.activity.changed.get("compiled")):
        return None
    is_job = case.trial.target.kind == "job"
    tested.change = "Pass --compile." if is_job else f"Compile the {model}: model.compile()."
    return tested


RECIPE = Recipe(compiling, order=90, combines=False, is_slow=_is_slow)
