"""Liger's loss for language models, which never holds the logits of the whole batch."""

import importlib.util
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.activity import Activity
from trainprobe.records.trial import Change
from trainprobe.worker.jobs.flags import library_of

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

_WORTH_TRYING = 0.02  # of the peak, in one copy of the logits; the loss holds three or more


class FusedLoss(Change):
    def __str__(self) -> str:
        return "Use a fused loss"

    def install(self, watcher: "Watcher") -> None:
        from torch import nn
        from transformers import PreTrainedModel

        from trainprobe.worker.changes.models import around_models, is_training
        from trainprobe.worker.jobs.hf_tuning import fuse_loss

        seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
            if is_training(model) and model not in seen:
                seen.add(model)
                inner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
                if inner is not None and fuse_loss(inner):
                    watcher.activity.changed["fused loss"] = type(inner).__name__
            return forward()

        around_models(watcher, call)


def _logit_bytes(activity: Activity) -> int:
    scores = (call.outputs[0] for call in activity.operators if call.name == "aten::_log_softmax")
    return max((t.shape[0] * t.stride[0] * t.itemsize for t in scores if t.shape), default=0)


def fused_loss(case: Case) -> Tested | None:
    activity, peak = case.activity, case.base.fit.peak_allocated_bytes or 0
    trains_transformer = activity.backwards and "transformers" in activity.versions
    if not trains_transformer or _logit_bytes(activity) <= _WORTH_TRYING * peak:
        return None
    if importlib.util.find_spec("liger_kernel") is None:
        case.notes.append("With liger-kernel installed, a fused loss would be tried too.")
        return None
    tested = case.test(FusedLoss())
    if not tested or not (model := tested.assessment.activity.changed.get("fused loss")):
        return None
    tested.change = f"Give the {model} Liger's fused loss: use_liger_kernel=True in Trainer."
    if library_of(case.trial.target.name):
        tested.change = "Pass --fused-loss."
    return tested


RECIPE = Recipe(fused_loss, order=45)
