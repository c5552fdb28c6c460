"""The trial that starts the program again, and loads the trained models into its new ones."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprobe.records.check_trials import LoadSaved, Reloaded, SavedModel
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.tasks.check import census, reload
from trainprobe.worker.tasks.check.probes import Prober
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.subjects import signature
from trainprobe.worker.tasks.check.values import finite_or_none

_PATIENCE = 300  # backward passes to wait for a model to be used


def load(trial: Trial[LoadSaved], channel: Channel) -> Record[Reloaded]:
    session = Session(trial, channel)
    if session.settings.shift_seeds:
        _shift_seeds()
    loader = _Loader(session)
    record = session.run(loader)
    session.finish(loader.found, record)


def _shift_seeds() -> None:
    """A checkpoint must not need the seed: random values that it lacks should differ."""
    manual_seed = torch.manual_seed

    def shifted(seed: int) -> torch.Generator:
        is_own = isinstance(sys._getframe(1).f_locals.get("self"), nn.Module)
        is_ours = sys._getframe(1).f_globals.get("__package__") == __package__
        return manual_seed(seed if is_own or is_ours else int(seed) ^ 1)

    torch.manual_seed = shifted


class _Loader(Listener):
    def __init__(self, session: Session[LoadSaved]) -> None:
        self.found = Reloaded()
        self._session = session
        self._folder = Path(session.settings.folder)
        self._waiting = list(session.settings.saved)
        self._seen: set[int] = set()
        self._main: nn.Module | None = None

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        model = census.unwrapped(model)
        if not with_gradients or id(model) in self._seen:
            return
        self._seen.add(id(model))
        # A model whose forward() is called directly shows itself only through its layers.
        around = [part for owner in census.outermost() for part in _path_to(model, owner)]
        for candidate in (*around, model):
            if saved := self._match(candidate):
                self._check(candidate, saved)
                self._seen.update(map(id, candidate.modules()))
                break
        if not self._waiting:
            self._probe()
            self._session.finish(self.found)

    def backward_ended(self) -> None:
        if self._session.hooks.backwards > _PATIENCE:
            self._session.finish(self.found)

    def _match(self, model: nn.Module) -> SavedModel | None:
        alike = [saved for saved in self._waiting if saved.signature == signature(model)]
        name = census.variables().get(id(model)) if len(alike) > 1 else None
        return min(alike, key=lambda saved: saved.label != name, default=None)

    def _check(self, model: nn.Module, saved: SavedModel) -> None:
        session = self._session
        session.channel.progress(f"reloading {saved.label}")
        self._waiting.remove(saved)
        if saved == session.settings.saved[0]:
            self._main = model
        try:
            check, largest = reload.compare(model, saved, self._folder, session.device.kind)
            self.found.differences[saved.stem] = finite_or_none(largest)
        except reload.Unchecked as early:
            check = early.check
        self.found.checks[saved.stem] = check
        session.leave(self.found)

    def _probe(self) -> None:
        session = self._session
        if self._main is None or any(c.status == "fail" for c in self.found.checks.values()):
            return
        call = reload.read_reference(session.settings.saved[0], self._folder).call
        prober = Prober(session, self._main, call)
        for probe in prober.probes(session.settings.longest):
            self.found.probes.append(probe)
            self.found.diverged = prober.diverged
            session.leave(self.found)


def _path_to(part: nn.Module, owner: nn.Module) -> list[nn.Module]:
    """The modules that contain `part`, from `owner` inwards."""
    path = next((name for name, module in owner.named_modules() if module is part), "")
    steps = path.split(".") if path else []
    return [owner.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
