"""Trials with gradient accumulation, which keeps gradients alive through a forward pass."""

from typing import TYPE_CHECKING

from trainprobe.records.changes import Flag
from trainprobe.records.notices import Notice
from trainprobe.records.trial import Change, Trial
from trainprobe.worker.jobs.flags import job_flags

if TYPE_CHECKING:
    from trainprobe.worker.observe.watcher import Watcher

ASSUMPTION = Notice(
    "batch", "Accumulation was run over two batches, since further ones only repeat the second."
)


class Accumulate(Change):
    def __str__(self) -> str:
        return "Accumulate gradients over 2 batches"

    def for_job(self) -> Change:
        return Flag("--accumulate", 2)

    def install(self, watcher: "Watcher") -> None:
        """Every other step meets the gradients of the step before, however the program clears them.

        Skipping updates instead would leave a short program without optimizer state.
        """
        import torch

        from trainprobe.worker.hooks.listener import Listener
        from trainprobe.worker.observe.models import weights_of

        kept: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        class Accumulating(Listener):
            def step_ended(self, optimizer: torch.optim.Optimizer, overflowed: bool) -> None:
                is_odd = watcher.models.optimizers.get(optimizer, 0) % 2
                if is_odd and not watcher.hooks.is_inside_step():
                    weights = weights_of(optimizer)
                    kept.update((id(w), (w, w.grad)) for w in weights if w.grad is not None)

            def backward_began(self, loss: torch.Tensor | None) -> None:
                while kept:
                    weight, gradient = kept.popitem()[1]
                    if weight.grad is None:
                        weight.grad = gradient.zero_()

        watcher.hooks.listen(Accumulating())


def accumulating(trial: Trial, steps: int) -> Trial:
    """The trial with the memory that accumulating over `steps` batches takes."""
    flags = job_flags(trial.target)
    if steps <= 1 or (flags and (flags.inference or flags.accumulate > 1)):
        return trial
    return Accumulate().suited(trial.target).apply(trial)
