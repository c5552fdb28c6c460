"""bitsandbytes' Adam, whose two moments take one byte each instead of four."""

import importlib.util
import inspect
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.trial import Change
from trainprobe.worker.jobs.flags import library_of

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

_WORTH_TRYING = 0.1  # of the peak, held by the optimizer's state


class EightBits(Change):
    def __str__(self) -> str:
        return "Use an 8-bit optimizer"

    def install(self, watcher: "Watcher") -> None:
        import bitsandbytes
        import torch

        def new(kind: type, *args: Any, **kwargs: Any) -> Any:
            if kind not in (torch.optim.Adam, torch.optim.AdamW) or not (args or kwargs):
                return object.__new__(kind)
            given = inspect.signature(kind.__init__).bind(None, *args, **kwargs).arguments
            kept = given.keys() & {"params", "lr", "betas", "eps", "weight_decay"}
            watcher.activity.changed["eight bits"] = kind.__name__
            return getattr(bitsandbytes.optim, f"{kind.__name__}8bit")(
                **{k: given[k] for k in kept}
            )

        torch.optim.Adam.__new__ = torch.optim.AdamW.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


def eight_bit_optimizer(case: Case) -> Tested | None:
    fit = case.base.fit
    state = fit.breakdown_bytes.get("optimizer_state", 0)
    if state <= _WORTH_TRYING * (fit.peak_allocated_bytes or 0):
        return None
    if importlib.util.find_spec("bitsandbytes") is None:
        case.notes.append("With bitsandbytes installed, an 8-bit optimizer would be tried too.")
        return None
    tested = case.test(EightBits())
    if not tested or not (old := tested.assessment.activity.changed.get("eight bits")):
        return None
    tested.change = f"Replace {old} by bitsandbytes.optim.{old}8bit."
    if library_of(case.trial.target.name):
        tested.change = "Pass --optimizer adamw-8bit."
    return tested


RECIPE = Recipe(eight_bit_optimizer, order=55)
