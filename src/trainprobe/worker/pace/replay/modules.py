"""Skips the calls of modules. Where a module cannot be skipped whole, its parts may be."""

import itertools
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay import debts
from trainprobe.gpu.replay.gradients import Engine
from trainprobe.gpu.replay.memo import Memo, Recording, context
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.replay.known import Known, Study, placement
from trainprobe.worker.pace.replay.signatures import Arguments
from trainprobe.worker.pace.replay.surroundings import PLAIN, glance
from trainprobe.worker.pace.replay.table import Entry, Family

_KEY = "_trainprobe"
_WARM_UP = 3  # calls, in which caches, workspaces and optimizer state come to be
_COSTLY = 2500  # blocks taken and freed in a call, above which its second call is recorded
_STRIKES = 4
_MISSES = 32  # of new sizes; any other novelty counts four times
_SMALL = 3  # operators
_RANDOM_EVIDENCE = 8  # calls that must agree, where a library draws numbers on the host
_MISSING = object()

Write = tuple["weakref.ref[nn.Module]", str, Any]


class Modules:
    def __init__(self, watcher: Watcher, engine: Engine) -> None:
        self._watcher, self._engine = watcher, engine
        self._is_closed = False  # a module is running in full, with all its parts
        self._owners: dict[int, weakref.WeakSet[Known]] = {}  # by the id of any of their parts
        self._counting: set[str] = set()  # modules with a part whose sizes follow the data's values
        self._writes: list[Write] | None = None  # of the call being recorded
        self._effects: weakref.WeakKeyDictionary[Memo, list[Write]] = weakref.WeakKeyDictionary()

    def run(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        watcher = self._watcher
        if self._is_closed or not watcher.may_replay() or watcher.hooks.in_backward:
            return call(module, *args, **kwargs)
        is_model = len(watcher.places.calls.names) == 1
        if is_model and not watcher.is_model_on_device:
            return self._in_full(call, module, args, kwargs)
        known = vars(module).get(_KEY)
        if not known or known.owner != id(module):
            known = vars(module)[_KEY] = Known(module, _WARM_UP if is_model else 0)
        if known.warm_up or known.is_small:
            return self._warming(known, call, module, args, kwargs)
        if known.strikes >= _STRIKES or (mode := context()) is None:
            return self._by_parts(call, module, args, kwargs)
        try:
            arguments = Arguments((args, kwargs))
        except Unrepeatable:
            return self._by_parts(call, module, args, kwargs)
        watcher.values_used += arguments.on_host
        study = self._study(known, module)
        state = known.attributes, study.flags(), study.surroundings()
        family = study.table[arguments.form, mode, state, watcher.places.site()]
        entry = family.find(arguments.sizes, arguments.tensors, study.own)
        if entry is not None and entry.memo.lasting and entry.memo.left_something_behind():
            entry.needed, known.strikes = max(entry.needed, 1), known.strikes + 2
        if is_model:
            debts.refresh()
        if entry is not None and family.allows(entry):
            return self._skip(known, study, entry, arguments)
        if entry is None:
            known.misses += 1 if family.entries else 4
            is_hopeless = known.misses > _MISSES or watcher.places.calls.names[-1] in self._counting
            if is_hopeless and not _is_distributed():
                return call(module, *args, **kwargs)
        recording = _Call(study, family, entry, arguments, (args, kwargs))
        return self._record(known, recording, lambda: self._in_full(call, module, args, kwargs))

    def set_attribute(self, assign: Any, module: nn.Module, name: str, value: Any) -> None:
        owners = self._owners.get(id(module))
        if owners and (old := vars(module).get(name, _MISSING)) is not value:
            self._changing(owners, module, name, old, value)
        assign(module, name, value)

    def restructure(self, change: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # `self.count += 1` registers a buffer again.
        is_same = len(args) > 1 and vars(module)["_buffers"].get(args[0], _MISSING) is args[1]
        for known in () if is_same else self._owners.get(id(module), ()):
            known.study = None
        return change(module, *args, **kwargs)

    def moved(self, model: nn.Module) -> None:
        for known in self._owners.get(id(model), set()) | self._inside(model):
            if known.study and placement(known.study.weights) != known.study.placement:
                known.study = None

    def _inside(self, model: nn.Module) -> set[Known]:
        found = (vars(part).get(_KEY) for part in model.modules()) if self._owners else ()
        return set(filter(None, found))

    def _changing(self, owners: Any, module: nn.Module, name: str, old: Any, value: Any) -> None:
        if isinstance(getattr(type(module), name, None), property):  # its setter's work is seen
            return
        registered = vars(module)["_parameters"].get(name, vars(module)["_buffers"].get(name))
        if value is registered and value is not None:  # as in `self.count += 1`
            return
        if self._writes is not None:
            self._writes.append(
                (weakref.ref(module), name, value if type(value) in PLAIN else _MISSING)
            )
        is_part = isinstance(value, nn.Module | nn.Parameter) or name in vars(module)["_modules"]
        change = hash((id(module), name, glance(old))) ^ hash((id(module), name, glance(value)))
        for known in owners:
            known.attributes ^= change
            if is_part or registered is not None:
                known.study = None

    def _study(self, known: Known, module: nn.Module) -> Study:
        if known.study is None or not known.study.is_current:
            known.study = Study(module, _is_distributed())
            for part in module.modules():
                self._owners.setdefault(id(part), weakref.WeakSet()).add(known)
        return known.study

    def _in_full(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._is_closed = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._is_closed = False

    def _warming(self, known: Known, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        known.warm_up, began = max(known.warm_up - 1, 0), card.ledger.tick
        output = self._in_full(call, module, args, kwargs)
        if known.warm_up and card.ledger.tick - began > _COSTLY:
            known.warm_up, known.strikes = 0, -_STRIKES  # early recordings may still disagree
        return output

    def _by_parts(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """DDP and FSDP wait for every gradient, so their parts are never skipped alone."""
        if _is_distributed():
            return self._in_full(call, module, args, kwargs)
        return call(module, *args, **kwargs)

    def _skip(self, known: Known, study: Study, entry: Entry, arguments: Arguments) -> Any:
        known.misses = 0
        entry.skips += 1
        self._watcher.activity.replayed += 1
        self._watcher.values_used += entry.memo.reads is not None
        for module, name, value in self._effects.get(entry.memo, ()):
            setattr(module(), name, value)
        return entry.memo.repeat(self._engine, arguments.tensors, study.own)

    def _record(self, known: Known, call: "_Call", run: Callable[[], Any]) -> Any:
        writes = self._writes = []
        try:
            output = call.recording.run(run)
        finally:
            self._writes = None
        try:
            if any(value is _MISSING for *_, value in writes) or known.study is not call.study:
                raise Unrepeatable
            memo = call.memo(output, self._engine)
        except Unrepeatable:
            known.strikes += 1
            call.family.entries.pop(call.arguments.sizes, None)
            return output
        self._effects[memo] = writes
        if call.entry is None and card.ledger.tick - call.began > _COSTLY:
            self._note_counting(memo, call.family)
        self._watcher.values_used += memo.reads is not None
        known.is_small = len(memo.work.calls) < _SMALL
        evidence = _RANDOM_EVIDENCE if call.drew_numbers else 1
        if call.family.add(call.arguments.sizes, memo, call.entry, evidence):
            known.strikes -= bool(known.strikes > 0 and call.entry)
        else:
            known.strikes += 2
            if call.entry is not None and call.entry.skips:
                self._watcher.note_unsteady()
        return output

    def _note_counting(self, memo: Memo, family: Family) -> None:
        """No recording of those would be used again, but one of the parts beside them may be."""
        earlier = [entry.memo.reads for entries in family.entries.values() for entry in entries]
        if memo.reads is None or len(earlier) < 2 or None in earlier:
            return
        others = map(memo.reads.readers_of_other_sizes, filter(None, earlier))
        for name in set.intersection(*others):
            self._counting.update(itertools.accumulate(name.split("."), "{}.{}".format))


class _Call:
    """One that is being recorded, with the Python state that it must leave as it was."""

    def __init__(
        self, study: Study, family: Family, entry: Entry | None, arguments: Arguments, given: Any
    ) -> None:
        self.study, self.family, self.entry, self.arguments = study, family, entry, arguments
        self.drew_numbers, self.began = False, card.ledger.tick
        self._given = given
        self._state, self._random = study.surroundings(identify=True), _random_state()
        self.recording = Recording(arguments.tensors, study.own)

    def memo(self, output: Any, engine: Engine) -> Memo:
        study, after = self.study, Arguments(self._given)
        self.drew_numbers = _random_state() != self._random
        before = self.arguments
        is_same = (after.form, after.sizes) == (before.form, before.sizes)
        if not is_same or list(map(id, after.tensors)) != list(map(id, before.tensors)):
            raise Unrepeatable
        if study.surroundings(identify=True) != self._state or study.has_backward_hooks:
            raise Unrepeatable
        if self.drew_numbers and study.surroundings.has_user_code:  # a rare branch may hang on them
            raise Unrepeatable
        earlier = self.entry.memo.backward if self.entry and not self.entry.is_derived else None
        return self.recording.memo(output, lambda found: study.backward_for(found, earlier), engine)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _random_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    _, keys, *position = numpy.get_state() if numpy else (None, None)
    ours = torch.get_rng_state()[:64].tolist()  # where it stands in its sequence, and the start
    return random.getstate(), ours, position, None if keys is None else int(keys[0])
