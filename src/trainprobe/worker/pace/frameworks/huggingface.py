"""Hugging Face's Trainer.

The adapter only moves `state.global_step` forward. The Trainer's own rules then decide whether
to log, evaluate, save or stop there.
"""

import functools
import math
from types import ModuleType
from typing import Any

from trainprobe.worker.observe import current
from trainprobe.worker.observe.models import UPDATES
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.frameworks.epochs import Epochs
from trainprobe.worker.pace.passes import Pass


def adapt(module: ModuleType) -> None:
    train = module.Trainer.train
    kind = type("TrainprobeCallback", (_Callback, module.TrainerCallback), {})

    @functools.wraps(train)
    def paced_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (watcher := current.watcher()) is None:
            return train(trainer, *args, **kwargs)
        callback = kind(watcher)
        trainer.add_callback(callback)
        try:
            return train(trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(callback)
            callback.end()

    module.Trainer.train = paced_train


class _Callback:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._epochs: Epochs | None = None
        self._last_step: int | None = None  # of the whole program, once it has trained to its end

    @property
    def epochs(self) -> Epochs:
        assert self._epochs is not None
        return self._epochs

    def end(self) -> None:
        if self._epochs is not None:
            self._epochs.end()
        if self._last_step is not None:
            self._watcher.pacer.reached(self._last_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.end()  # auto_find_batch_size begins again after an OOM
        self._epochs = Epochs(self._watcher)
        self._steps_per_epoch = _steps_per_epoch(args, given["train_dataloader"])
        self._total = state.max_steps / (self._steps_per_epoch or state.max_steps)
        self._epoch = int(state.epoch or 0)
        self._milestones = _milestones(args, state)
        self._loaders: list[Pass] = []
        self._steps_before = self._watcher.pacer.position().step - state.global_step
        self._late_steps = 0
        self._jumped_to_end = False
        evaluations = self._count(args.eval_strategy, state.eval_steps, state)
        saves = self._count(args.save_strategy, state.save_steps, state)
        saves = evaluations if args.save_strategy == "best" else saves
        self.epochs.announce(self._total, evaluations + args.eval_on_start, saves)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loaders = self.epochs.loaders() or self._loaders
        for loader in self._loaders:
            if self._steps_per_epoch is None:  # a stream, read for as long as max_steps says
                loader.length = state.max_steps * args.gradient_accumulation_steps
        repeats = self.epochs.extend(self._loaders, self._wants_more)
        self._late_steps += self.epochs.cut
        self._milestones = [step for step in self._milestones if step > state.global_step]
        if self._milestones:
            if repeats or self.epochs.cut:
                state.global_step = self._milestones.pop(0) - 1
        elif (repeats and self._is_last_epoch()) or self._late_steps >= UPDATES:
            state.global_step = max(state.global_step, state.max_steps - 1)
            self._jumped_to_end = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._jumped_to_end:
            state.epoch = self._total
        # It would otherwise ask the spent loader for a batch at every step that is left.
        if any(loader.cut for loader in self._loaders) and not self.epochs.loaders():
            control.should_epoch_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch, self._loaders = self._epoch + 1, []
        self.epochs.lap()
        if self.epochs.cut and not self._jumped_to_end:
            state.epoch = max(state.epoch, math.ceil(self._total) - 1)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._last_step = self._steps_before + state.max_steps

    def _wants_more(self) -> bool:
        return bool(self._milestones) or (self._is_last_epoch() and not self._jumped_to_end)

    def _is_last_epoch(self) -> bool:
        return self._epoch + 1 >= self._total

    def _count(self, strategy: str, every: int, state: Any) -> int:
        if strategy == "steps" and every:
            return math.ceil(state.max_steps / every)
        return math.ceil(self._total) if strategy == "epoch" else 0


def _steps_per_epoch(args: Any, loader: Any) -> int | None:
    try:
        return max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
    except (TypeError, NotImplementedError):
        return None


def _milestones(args: Any, state: Any) -> list[int]:
    """The next step, before the last, at which it logs, at which it evaluates and it saves."""
    schedules = (
        (args.logging_strategy, state.logging_steps, 0),
        (args.eval_strategy, state.eval_steps, args.eval_delay or 0),
        (args.save_strategy, state.save_steps, 0),
    )
    steps = {
        math.ceil(max(state.global_step + 1, delay) / every) * every
        for strategy, every, delay in schedules
        if strategy == "steps" and every
    }
    return sorted(step for step in steps if step < state.max_steps)
