"""Skips what follows a backward pass: unscaling, clipping and the optimizer's step."""

import weakref
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from trainprobe.gpu.replay.gradients import Engine
from trainprobe.gpu.replay.memo import Recording, Tensors, context, is_plain
from trainprobe.gpu.replay.templates import Unrepeatable
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.replay.surroundings import PLAIN
from trainprobe.worker.pace.replay.table import Table

_WARM_UP = 3
_STRIKES = 4

_grad = attrgetter("grad")


class _Known:
    def __init__(self) -> None:
        self.table = Table()
        self.warm_up = _WARM_UP
        self.strikes = 0
        self.skips = 0  # of an optimizer, since its counters were last brought up to date


class Updates:
    def __init__(self, watcher: Watcher, engine: Engine) -> None:
        self._watcher, self._engine = watcher, engine
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()
        self._functions: dict[Any, _Known] = {}
        self._is_running = False

    def step(self, step: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        closure = kwargs.get("closure", args[0] if args else None)
        # torch's own first-order optimizers call the closure once, before anything else.
        is_torchs = step.__module__.startswith("torch.optim.") and not _searches(optimizer)
        if not self._may_skip() or len(args) + len(kwargs) > 1 or (closure and not is_torchs):
            return step(optimizer, *args, **kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (known := self._optimizers.get(optimizer)) is None:
            known = self._optimizers[optimizer] = _Known()
        weights = weights_of(optimizer)
        key = len(optimizer.state), *map(_settings, optimizer.param_groups)
        is_steady = is_torchs or step.__module__.startswith("bitsandbytes.optim.")

        def run() -> Any:
            if is_steady:
                _count_steps(optimizer, known.skips)
            known.skips, before = -1, None if is_steady else _counters(optimizer)
            result = step(optimizer) if closure is not None else step(optimizer, *args, **kwargs)
            if not is_steady and _counters(optimizer) != before:  # it may have periodic work
                known.strikes += 1
                known.warm_up += 1
            return result

        result = self._once(known, key, weights, run, writes=True)
        known.skips += 1
        return result if closure is None else loss

    def clip(self, clip: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._may_skip() or isinstance(parameters, torch.Tensor):
            return clip(parameters, *args, **kwargs)
        weights = list(parameters)
        key = tuple(_kind(value) for value in (*args, *kwargs.values()))
        return self._function(clip, key, weights, lambda: clip(weights, *args, **kwargs))

    def unscale(self, unscale: Any, scaler: Any, optimizer: Optimizer, *args: Any) -> Any:
        if not self._may_skip():
            return unscale(scaler, optimizer, *args)
        run = lambda: unscale(scaler, optimizer, *args)  # noqa: E731
        return self._function(unscale, _kind(args[-1]), weights_of(optimizer), run, flags=args[1:2])

    def _function(
        self,
        function: Any,
        key: Any,
        weights: list[Any],
        run: Callable[[], Any],
        flags: Tensors = (),
    ) -> Any:
        if (known := self._functions.get(place := (function, self._watcher.places.site()))) is None:
            known = self._functions[place] = _Known()
        return self._once(known, key, weights, run, flags=flags)

    def _may_skip(self) -> bool:
        watcher = self._watcher
        return watcher.may_replay() and not (self._is_running or watcher.hooks.is_inside_step())

    def _once(
        self,
        known: _Known,
        key: Any,
        weights: list[Any],
        run: Callable[[], Any],
        writes: bool = False,
        flags: Tensors = (),
    ) -> Any:
        """`writes` says that it changes the weights, and `flags` are tensors that it may return."""
        if known.warm_up or known.strikes >= _STRIKES or (mode := context()) is None:
            known.warm_up = max(known.warm_up - 1, 0)
            return self._in_full(run)
        lacking = bytes(map(is_, map(_grad, weights), repeat(None)))
        family = known.table[key, mode, lacking, _ends(weights)]
        entry = family.find((), (), ())
        if entry is not None and family.allows(entry):
            entry.skips += 1
            self._watcher.activity.replayed += 1
            own = _plain(weights) if writes and not entry.memo.is_stale else ()
            return entry.memo.repeat(self._engine, flags, own)
        recording = Recording(flags, _plain(weights) if writes else ())
        result = recording.run(lambda: self._in_full(run))
        try:
            memo = recording.memo(result, _no_backward, self._engine, as_guesses=not flags)
        except Unrepeatable:
            known.strikes += 1
            return result
        is_usable = memo.reads is None and memo.work.calls
        known.strikes += not (is_usable and family.add((), memo, entry, 1))
        return result

    def _in_full(self, run: Callable[[], Any]) -> Any:
        self._is_running = True
        try:
            return run()
        finally:
            self._is_running = False


def _plain(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list(filter(is_plain, weights))


def _ends(weights: list[Any]) -> tuple[Any, ...]:
    """A new model may get the addresses of an old one, and a cast keeps them."""
    return tuple([(id(w), w.shape, w.dtype) for w in weights[:1] + weights[-1:]])


def _kind(value: Any) -> Any:
    """Rates and thresholds change no operator, unless they are zero."""
    if type(value) is float:
        return value == 0
    return value if type(value) in PLAIN else type(value)


def _settings(group: dict[str, Any]) -> tuple[Any, ...]:
    return tuple([_kind(value) for name, value in group.items() if name != "lr"])


def _searches(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS)


def _counters(optimizer: Optimizer) -> list[Any]:
    """The numbers that it keeps on the host."""
    tables = [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    values = (value for table in tables if isinstance(table, dict) for value in table.values())
    on_host = (
        v for v in values if not isinstance(v, torch.Tensor) or (v.is_cpu and v.numel() == 1)
    )
    return [float(value) for value in on_host if isinstance(value, int | float | torch.Tensor)]


def _count_steps(optimizer: Optimizer, skipped: int) -> None:
    for state in optimizer.state.values() if skipped else ():
        if isinstance(count := state.get("step"), torch.Tensor) and count.is_cpu:
            count += skipped
        elif type(count) is int:
            state["step"] += skipped


def _no_backward(leaves: Tensors) -> NoReturn:
    raise Unrepeatable
