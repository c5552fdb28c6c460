"""Lightning's Trainer, under both of its package names.

A shortened epoch ends with a batch that is marked as the last. Whatever the real run would do
at some time, validating or saving, is made due on that batch.
"""

import functools
import math
from datetime import timedelta
from types import ModuleType
from typing import Any

from trainprobe.worker.observe import current
from trainprobe.worker.pace.frameworks.epochs import Epochs
from trainprobe.worker.pace.passes import Pass

_EXTRAS = 4  # batches; one is enough, unless Lightning reads ahead


def adapt(module: ModuleType) -> None:
    fit = module.Trainer.fit
    # Processes that a strategy spawns get a callback that does nothing.
    plain = {"__reduce__": lambda self: (module.Callback, ())}
    kind = type("TrainprobeCallback", (_Callback, module.Callback), plain)

    @functools.wraps(fit)
    def paced_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (watcher := current.watcher()) is None:
            return fit(trainer, *args, **kwargs)
        callback = kind(Epochs(watcher))
        trainer.callbacks.insert(0, callback)
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            trainer.callbacks = [other for other in trainer.callbacks if other is not callback]
            callback.restore()
            callback.epochs.end()

    module.Trainer.fit = paced_fit


class _Callback:
    def __init__(self, epochs: Epochs) -> None:
        self.epochs = epochs
        self._changes: list[tuple[Any, str, Any]] = []
        self._training: list[Pass] = []
        self._total = self._batches = math.inf  # epochs and batches of the real run
        self._closing = self._is_final = False

    def restore(self) -> None:
        while self._changes:
            setattr(*self._changes.pop())

    def on_sanity_check_start(self, trainer: Any, model: Any) -> None:
        self._training = self.epochs.loaders()

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._total, self._batches = _extent(trainer)
        validations = self._validations(trainer)
        saves = [self._saves(trainer, checkpoint) for checkpoint in trainer.checkpoint_callbacks]
        total = self._total if self._total < math.inf else None
        self.epochs.announce(total, _whole(validations), _whole(sum(saves)))

    def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
        self.restore()
        if self.epochs.cut and self._total < math.inf:  # go on to the last
            progress = trainer.fit_loop.epoch_progress.current
            last = max(math.ceil(self._total) - 1, progress.processed)
            progress.processed = progress.completed = last
        self._is_final = self.epochs.cut

    def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
        loaders = self._training = self.epochs.loaders()
        for loader in loaders:  # limit_train_batches, or a stream that max_steps ends
            _limit(loader, min(trainer.num_training_batches, loader.length or self._batches))
        repeats = self.epochs.extend(loaders, lambda: all(p.extras < _EXTRAS for p in loaders))
        self._closing = repeats or (self._is_final and trainer.is_last_batch)
        if self._closing:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
            self._make_due(trainer)

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        if self._closing:
            self.epochs.close(self._training)

    def on_validation_batch_start(
        self, trainer: Any, model: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            for loader in self._validating()[-1:]:
                _limit(loader, trainer.num_val_batches[dataloader_idx])

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        self.epochs.close(self._validating())

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        self.epochs.lap()
        if self._is_final or (self._closing and trainer.current_epoch + 1 >= self._total):
            self._change(trainer.fit_loop, "min_epochs", 0)
            self._change(trainer.fit_loop.epoch_loop, "min_steps", None)
            trainer.should_stop = True

    def _validating(self) -> list[Pass]:
        return [loader for loader in self.epochs.loaders() if loader not in self._training]

    def _make_due(self, trainer: Any) -> None:
        saves = {each: self._saves(trainer, each) for each in trainer.checkpoint_callbacks}
        if self._validations(trainer):
            self._change(trainer, "val_check_batch", 1)
            if trainer.check_val_every_n_epoch:
                self._change(trainer, "check_val_every_n_epoch", 1)
            self._change(trainer, "_val_check_time_interval", None)
        for checkpoint in (each for each, count in saves.items() if count):
            for name in ("_every_n_train_steps", "_every_n_epochs"):
                if getattr(checkpoint, name, 0):
                    self._change(checkpoint, name, 1)
            if getattr(checkpoint, "_train_time_interval", None):
                self._change(checkpoint, "_train_time_interval", timedelta(microseconds=1))

    def _validations(self, trainer: Any) -> float:
        """How often a real run validates. Infinite where the clock decides."""
        if not trainer.enable_validation:
            return 0
        if getattr(trainer, "_val_check_time_interval", None):
            return math.inf
        interval, every = trainer.val_check_batch, trainer.check_val_every_n_epoch
        if interval == math.inf:  # whenever the stream ends
            return math.inf
        if every is None or self._total <= 1:
            return _times(self._batches, interval) * (every in (None, 1))
        per_epoch = _times(trainer.num_training_batches, interval)
        return _times(self._total, every) and _times(self._total, every) * per_epoch

    def _saves(self, trainer: Any, checkpoint: Any) -> float:
        """At most: one that keeps only the best skips some."""
        if steps := getattr(checkpoint, "_every_n_train_steps", 0):
            return _times(self._batches / trainer.accumulate_grad_batches, steps)
        if getattr(checkpoint, "_train_time_interval", None):
            return math.inf
        every = getattr(checkpoint, "every_n_epochs", 0)
        if every == 1:
            return self._validations(trainer) or max(_times(self._total, 1), 1)
        return _times(self._total, every) if every else 0

    def _change(self, owner: Any, name: str, value: Any) -> None:
        """Until the next epoch begins. Older versions lack some of these settings."""
        if hasattr(owner, name):
            self._changes.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)


def _extent(trainer: Any) -> tuple[float, float]:
    """The epochs and the batches of a real run, infinite where nothing limits them."""
    per_epoch = trainer.num_training_batches
    epochs = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else math.inf
    batches = epochs * per_epoch
    if trainer.max_steps > 0 and trainer.max_steps * trainer.accumulate_grad_batches < batches:
        batches = trainer.max_steps * trainer.accumulate_grad_batches
        epochs = batches / per_epoch if per_epoch < math.inf else 1
    return epochs, batches


def _limit(loader: Pass, batches: float) -> None:
    if batches < (loader.length or math.inf):
        loader.length = int(batches)


def _times(total: float, every: float) -> float:
    return total if total == math.inf else total // every


def _whole(count: float) -> int | None:
    return None if count == math.inf else int(count)
