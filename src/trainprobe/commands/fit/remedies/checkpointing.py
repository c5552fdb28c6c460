"""Activations computed again in the backward pass, instead of being kept."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.errors import UsageError
from trainprobe.records.trial import Change

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher


class Checkpointing(Change):
    def __str__(self) -> str:
        return "Turn activation checkpointing on"

    def install(self, watcher: "Watcher") -> None:
        from torch import nn

        from trainprobe.worker.changes.models import around_models, is_training

        seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
            if is_training(model) and model not in seen:
                seen.update(model.modules())
                if how := _checkpoint(model):
                    watcher.activity.changed["checkpointing"] = how
            return forward()

        around_models(watcher, call)


def _checkpoint(model: Any) -> str:
    """Switch checkpointing on, and say how to do the same by hand."""
    from trainprobe.worker.jobs.checkpointing import enable_checkpointing

    before = {module: vars(module).get("forward") for module in model.modules()}
    try:
        enable_checkpointing(model)
    except UsageError:
        return ""
    wrapped = [type(m).__name__ for m, old in before.items() if vars(m).get("forward") is not old]
    if wrapped:
        blocks = " and ".join(dict.fromkeys(wrapped))
        return f"Call each {blocks} through torch.utils.checkpoint.checkpoint(use_reentrant=False)."
    switches = (
        "gradient_checkpointing_enable",
        "activation_checkpointing_enable",
        "set_grad_checkpointing",
    )
    found = (
        f"{name}() on the {type(m).__name__}"
        for m in before
        for name in switches
        if hasattr(m, name)
    )
    return f"Call {next(found)}."


def checkpointing(case: Case) -> Tested | None:
    if not case.activity.backwards:
        return None
    tested = case.test(Checkpointing())
    if not tested or not (how := tested.assessment.activity.changed.get("checkpointing")):
        return None
    tested.change = "Pass --checkpointing." if case.trial.target.kind == "job" else how
    return tested


RECIPE = Recipe(checkpointing, order=40)
