"""16-bit arithmetic under autocast."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.changes import Flag
from trainprobe.records.trial import Change

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher


@dataclass(frozen=True)
class Autocast(Change):
    dtype: str
    needs_scaler: bool = False

    def __str__(self) -> str:
        text = f'Run the model and the loss under torch.autocast("cuda", torch.{self.dtype})'
        return text + ", with a GradScaler" * self.needs_scaler

    def for_job(self) -> Change:
        return Flag("--precision", "bf16" if self.dtype == "bfloat16" else "fp16")

    def install(self, watcher: "Watcher") -> None:
        """From a model's call until backward, so that the loss is inside it too."""
        import torch
        from torch import nn

        from trainprobe.worker.changes.models import around_models, is_training
        from trainprobe.worker.hooks.listener import Listener

        region = functools.partial(torch.autocast, watcher.device.kind, getattr(torch, self.dtype))
        until_backward = ExitStack()
        is_open = False

        def call(model: nn.Module, forward: Callable[[], Any]) -> Any:
            nonlocal is_open
            if is_training(model) and not is_open:
                until_backward.enter_context(region())
                is_open = True
            with region():
                output = forward()
            narrow = isinstance(output, torch.Tensor) and output.dtype == getattr(torch, self.dtype)
            return output.float() if narrow and not is_open else output  # NumPy has no bfloat16

        class Closing(Listener):
            def backward_began(self, loss: torch.Tensor | None) -> None:
                nonlocal is_open
                is_open = False
                until_backward.close()

        around_models(watcher, call)
        watcher.hooks.listen(Closing())


def mixed_precision(case: Case) -> Tested | None:
    outputs = (spec for operator in case.activity.operators for spec in operator.outputs)
    if any(spec.dtype in ("float16", "bfloat16") for spec in outputs):
        return None
    if case.trial.gpu is not None and case.trial.gpu.capability >= (8, 0):
        return case.test(Autocast("bfloat16"))
    return case.test(Autocast("float16", needs_scaler=bool(case.activity.optimizers)))


RECIPE = Recipe(mixed_precision, order=30)
