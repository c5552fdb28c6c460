"""The trials of the `resume` check: note the whole training state before each optimizer step.

commands/check/resume_comparison.py compares what they find.
"""

import gc
import glob
import os
import time
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainprobe.records.check_trials import Kind, Mark, Resume, Snapshot, StateHistory
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.when_imported import when_imported
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import leaves, tensors
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check import census, job_resume
from trainprobe.worker.tasks.check.session import Session, random_state
from trainprobe.worker.tasks.check.values import mark

# Steps to note after the first checkpoint. Quick ones go on, to cross the end of an epoch.
_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 3, 48, 10.0


def follow(trial: Trial[Resume], channel: Channel) -> Record[StateHistory]:
    session = Session(trial, channel)
    recorder = _Recorder(session)
    record = session.run(
        recorder, loop=lambda state: job_resume.run(session, state, recorder.saved)
    )
    session.finish(recorder.timeline, record)


class _Checkpoints:
    """Tells when the program has written the checkpoint that the resume arguments name."""

    def __init__(self, session: Session[Resume], written: list[str]) -> None:
        self._paths = session.settings.checkpoints
        self._written = written
        self._pending = False
        self._stamps: dict[str, Any] = {}
        self.is_new()
        if session.trial.target.kind != "job":
            session.hooks.replace(torch, "save", self._save)
            when_imported(
                "safetensors.torch", lambda m: session.hooks.replace(m, "save_file", self._save)
            )

    def is_new(self) -> bool:
        saving, self._pending = self._pending, False
        found = [match for path in self._paths for match in glob.glob(f"{glob.escape(path)}*")]
        # Logs change a folder too, so one is only looked at after a save.
        stamps = {path: _stamp(path) for path in found if saving or not os.path.isdir(path)}
        changed = any(self._stamps.get(path) != stamp for path, stamp in stamps.items())
        self._stamps |= stamps
        return changed if self._paths else saving

    def _save(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        self._pending = True
        for path in (*args[1:2], kwargs.get("f")):
            if isinstance(path, str | os.PathLike) and str(path) not in self._written:
                self._written.append(str(path))
        return save(*args, **kwargs)


def _stamp(path: str) -> list[tuple[str, int, int]]:
    files = [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]
    return sorted((str(file), file.stat().st_mtime_ns, file.stat().st_size) for file in files)


class _Recorder(Listener):
    def __init__(self, session: Session[Resume]) -> None:
        self.timeline = StateHistory()
        self._session = session
        self._settings = session.settings
        self._checkpoints = _Checkpoints(session, self.timeline.written)
        self._began = self._first_saved = time.perf_counter()
        self._calls: list[tuple[bool, list[Mark]]] = []  # since the last backward pass
        self._batches: list[Mark] = []  # since the last step or checkpoint
        self._losses: list[Mark] = []
        self._first_random: dict[str, Any] = {}
        self._company: dict[int, _Company] = {}

    def saved(self) -> None:
        timeline = self.timeline
        if timeline.steps and timeline.steps not in timeline.saves:
            self._first_saved = self._first_saved if timeline.saves else time.perf_counter()
            timeline.saves.append(timeline.steps)
        self._calls, self._batches, self._losses = [], [], []

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if not with_gradients or next(model.parameters(), None) is None:
            return
        if self._checkpoints.is_new():
            self.saved()
        if self._is_noting():
            given = tensors((args, kwargs)).values()
            self._calls.append((model.training, [mark(t) for t in given if not t.requires_grad]))

    def backward_began(self, loss: torch.Tensor | None) -> None:
        # Calls in evaluation mode were validation without no_grad(), unless there are no others.
        calls = [marks for training, marks in self._calls if training]
        calls = calls or [marks for _, marks in self._calls[-1:]]
        self._batches += [each for marks in calls for each in marks]
        self._calls = []
        if loss is not None and self._is_noting():
            self._losses.append(mark(loss))

    def stepping(self, optimizer: Optimizer) -> None:
        if self._session.hooks.in_backward:  # one optimizer for each weight; no moment to stop at
            return
        if self._checkpoints.is_new():
            self.saved()
        timeline = self.timeline
        self._first_random = self._first_random or random_state(self._session.device.kind)
        if self._is_noting():
            timeline.snapshots[timeline.steps] = self._snapshot(optimizer)
        if self._has_enough():
            self._session.finish(timeline)
        self._batches, self._losses = [], []
        timeline.steps += 1
        self._session.channel.progress(f"step {timeline.steps}")

    def _is_noting(self) -> bool:
        if self._settings.role == "interrupted":
            return self.timeline.steps == self._settings.stop_at
        return self._settings.role == "resumed" or bool(self.timeline.saves)

    def _has_enough(self) -> bool:
        timeline, now = self.timeline, time.perf_counter()
        if self._settings.stop_at is not None:
            return timeline.steps >= self._settings.stop_at
        if not timeline.saves:
            timeline.is_cut_short = now - self._began > self._session.trial.timeout / 2
            return timeline.is_cut_short
        noted = len(timeline.snapshots)
        most = 2 * _FEWEST_STEPS if self._session.state else _MOST_STEPS
        return noted >= most or (noted >= _FEWEST_STEPS and now - self._first_saved > _SECONDS)

    def _snapshot(self, optimizer: Optimizer) -> Snapshot:
        if id(optimizer) not in self._company:
            self._company[id(optimizer)] = _Company(optimizer)
        found = {(kind, name): mark(value) for kind, name, value in self._company[id(optimizer)]}
        found |= {("batch", str(index)): each for index, each in enumerate(self._batches)}
        found |= {("loss", str(index)): each for index, each in enumerate(self._losses)}
        for name, state in random_state(self._session.device.kind).items():
            found["random", name] = _random_mark(state)
            drawn = found["random", name] != _random_mark(self._first_random.get(name, state))
            if drawn and name not in self.timeline.drawn:
                self.timeline.drawn.append(name)
        return found


def _random_mark(state: Any) -> Mark:
    if isinstance(state, torch.Tensor):
        return mark(state)
    return Mark(hash(tuple(leaf for _, leaf in leaves(state) if isinstance(leaf, int))), "")


class _Company:
    """An optimizer, and everything that trains along with it."""

    def __init__(self, optimizer: Optimizer) -> None:
        gc.collect()  # a program may have built, and dropped, others before it resumed
        self._optimizer = optimizer
        weights, models = weights_of(optimizer), census.outermost()
        self._models = census.labelled(census.in_order(models, weights))
        every = [w for each in census.instances(Optimizer) for w in weights_of(each)]
        trained, names = set(census.in_order(models, every)), census.variables()
        self._copies = {names[id(m)]: m for m in models if id(m) in names and m not in trained}
        self._names = {id(weight): f"tensor {index}" for index, weight in enumerate(weights)}
        for label, model in self._models.items():
            self._names |= {id(weight): name for name, weight in model.named_parameters(label)}
        self._schedulers = _schedulers(weights)
        self._scalers = [s for s in census.instances(torch.amp.GradScaler) if s.is_enabled()]

    def __iter__(self) -> Iterator[tuple[Kind, str, Any]]:
        weights = weights_of(self._optimizer)
        for label, model in self._models.items():
            weights += model.parameters()
            saved = model.state_dict().keys()
            for name, buffer in model.named_buffers():
                if name in saved:  # the others are caches, unless the loss says otherwise
                    yield "buffers", f"{label}.{name}", buffer
        for weight in {id(weight): weight for weight in weights}.values():
            name = self._names.get(id(weight), "")
            yield "weights", name, weight
            for key, value in _plain(self._optimizer.state.get(weight, {})):
                yield "optimizer", f"{key} of {name}", value
        for label, model in self._copies.items():
            yield from (("copy", name, w) for name, w in model.named_parameters(label))
        for index, scheduler in enumerate(self._schedulers):
            for key, value in _plain(scheduler.state_dict()):
                if not key.startswith("_"):
                    yield "scheduler", f"{type(scheduler).__name__}{index or ''}.{key}", value
        for index, group in enumerate(self._optimizer.param_groups):
            for key, value in _plain({k: v for k, v in group.items() if "param" not in k}):
                yield "scheduler", f"{key} of parameter group {index}", value
        if len(self._scalers) == 1:  # several cannot be told apart between runs
            for key, value in _plain(self._scalers[0].state_dict()):
                yield "scaler", key, value


def _schedulers(weights: list[torch.Tensor]) -> list[LRScheduler]:
    """Those of this optimizer, even through a wrapper, and not the parts of a chain."""
    found = [
        each
        for each in census.instances(LRScheduler)
        if any(w is weights[0] for w in weights_of(getattr(each, "optimizer", None))[:1])  # type: ignore[arg-type]
    ]
    parts = {id(leaf) for each in found for _, leaf in leaves(vars(each))}
    whole = [each for each in found if id(each) not in parts]
    return sorted(whole, key=lambda each: (type(each).__name__, -getattr(each, "last_epoch", 0)))


def _plain(state: Any) -> Iterator[tuple[str, Any]]:
    """Tensors and numbers. Other objects print their address."""
    for key, value in leaves(state):
        if isinstance(value, torch.Tensor):
            yield key, value
        elif isinstance(value, Real):
            yield key, float(value)
