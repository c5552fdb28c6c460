"""The parts of `learning` that need real values: the loss itself, and training on one batch."""

import math
from typing import Any

from trainprobe.records.check_trials import Trained
from trainprobe.records.checks import Check
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.tasks.check import fixed_batch
from trainprobe.worker.tasks.check.first_steps import FirstSteps
from trainprobe.worker.tasks.check.histories import Histories
from trainprobe.worker.tasks.check.losses import Losses
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.tape import Tape

_MOST_FAULTS = 3


class Learning:
    def __init__(self, session: Session[Any], histories: Histories, is_chosen: bool) -> None:
        hooks = session.hooks
        self._session, self._histories, self._is_chosen = session, histories, is_chosen
        self._losses, self._tape = Losses(hooks), Tape(hooks, session.device.kind)
        self._first = FirstSteps(hooks, self._losses.observe, self._tape.observe)

    def listeners(self) -> list[Listener]:
        return [self._losses, self._tape, self._first] if self._is_chosen else [self._losses]

    def end(self) -> None:
        self._first.end()

    def describe(self, found: Trained) -> None:
        found.result.losses = self._losses.curve
        groups = (history.group for history in self._histories.all.values() if history.group)
        found.rates = next((group.rates for group in groups), [])
        faults = list(self._losses.faults)[:_MOST_FAULTS]
        found.learning = [Check("learning", "fail", fault) for fault in faults]

    def train_on_one_batch(self, found: Trained, step_seconds: float) -> None:
        if not self._is_chosen or found.learning:
            return
        thorough = self._session.trial.options.thorough
        if step_seconds > fixed_batch.SLOWEST_STEP and not thorough:
            detail = "Its steps are too slow here to train on one batch. --thorough does that."
            found.learning.append(Check("learning", "skip", detail))
            found.result.timed_out.append("learning")
            return
        self._session.channel.progress("training on one batch")
        seconds = self._session.trial.timeout / 8
        seconds = min(seconds, math.inf if thorough else fixed_batch.SECONDS)
        check, found.result.fixed_batch_losses = fixed_batch.train_on_one_batch(
            self._tape, self._histories, found.result.losses, seconds
        )
        found.learning.append(check)
