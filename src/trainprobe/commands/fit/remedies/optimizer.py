"""A leaner optimizer. The default, foreach, holds temporaries for all parameters at once."""

import functools
import inspect
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.changes import Flag
from trainprobe.records.trial import Change, Trial
from trainprobe.worker.jobs.flags import library_of

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

_NEAR_PEAK = 0.9


@dataclass(frozen=True)
class Implementation(Change):
    name: str  # as --optimizer-impl has it
    argument: str

    def __str__(self) -> str:
        return f"Build the optimizer with {self.argument}"

    def install(self, watcher: "Watcher") -> None:
        import torch

        wanted = {"foreach": False, "fused": self.name == "fused"}

        def patch(kind: Any) -> None:
            build, accepted = kind.__init__, inspect.signature(kind.__init__).parameters
            if wanted["fused"] and "fused" not in accepted:
                return

            @functools.wraps(build)
            def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
                watcher.activity.changed["optimizer"] = type(optimizer).__name__
                build(
                    optimizer, *args, **kwargs | {k: v for k, v in wanted.items() if k in accepted}
                )

            kind.__init__ = __init__

        for kind in vars(torch.optim).values():
            if isinstance(kind, type) and "foreach" in inspect.signature(kind).parameters:
                patch(kind)


def leaner_optimizer(case: Case) -> Tested | None:
    fit = case.base.fit
    step = max((p.peak_bytes for p in fit.phases if p.name == "optimizer step"), default=0)
    if step <= _NEAR_PEAK * (fit.peak_allocated_bytes or 0):
        return None
    for change in (
        Implementation("fused", "fused=True"),
        Implementation("for-loop", "foreach=False"),
    ):
        tested = case.test(change)
        if tested and (built := tested.assessment.activity.changed.get("optimizer")):
            return replace(tested, change=_wording(case.trial, change, built))
    return None


def _wording(trial: Trial, change: Implementation, built: str) -> str:
    if trial.target.kind != "job":
        return f"Build {built} with {change.argument}."
    flag = Flag("--optimizer-impl", change.name)
    if library_of(trial.target.name):
        return f"{flag}."
    return f"{flag}, or build the Job's own optimizer with {change.argument}."


RECIPE = Recipe(leaner_optimizer, order=20)
