"""Follows the host's memory and the program's files, and projects both over what was skipped."""

import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainprobe.records.loops import Loop
from trainprobe.records.machine import HostUse
from trainprobe.records.trial import Trial
from trainprobe.when_imported import when_imported
from trainprobe.worker.devices.host import resident_peak
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.observe import workers
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import length_of
from trainprobe.worker.protect import guard

Series = list[tuple[int, int]]  # bytes, by the number of the model's calls

_LOOK_SECONDS = 0.25
_PATIENCE = 50  # times what a look took, until the next
_LEAST_GROWTH = 16 << 20  # in each stretch; the simulation's own records grow by less
_EXAMINING_SECONDS = {True: 1.0, False: 0.1}  # by whether a limit depends on it
_KINDS_OF_LOADER = 4
_now = time.perf_counter  # the real one


class Host(Listener):
    def __init__(self, watcher: Watcher, scratch: Path, trial: Trial[Any]) -> None:
        self._watcher, self._scratch, self._is_limited = watcher, scratch, bool(trial.host_limit)
        self._examines = trial.examines_workers or self._is_limited
        self._process, self._thread = psutil.Process(), threading.get_ident()
        self._memory: Series = []
        self._files: Series = []  # without what the saves added
        self._saves: dict[Loop, dict[int, int]] = {}  # what each added, by the calls before it
        self._size = self._largest = self._saved = 0
        self._due = self._saves_due = 0.0
        self._workers: dict[object, workers.Workers] = {}

    def install(self) -> None:
        hooks = self._watcher.hooks
        hooks.listen(self)
        hooks.replace(DataLoader, "__iter__", self._opening)
        hooks.replace(torch, "save", self._save)
        when_imported("safetensors.torch", lambda m: hooks.replace(m, "save_file", self._save))

    def finished(self, model: nn.Module) -> None:
        if _now() > self._due:
            with self._watcher.device.clock.paused():
                began, calls = _now(), self._watcher.activity.forwards
                unseen = self._watcher.device.hollow_bytes()
                self._memory.append((calls, self._process.memory_info().rss + unseen))
                self._files.append((calls, self._measure_files() - self._saved))
                self._due = _now() + max(_LOOK_SECONDS, _PATIENCE * (_now() - began))

    def _opening(self, start: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        if self._examines and loader.num_workers and threading.get_ident() == self._thread:
            key = type(loader.dataset), length_of(loader.dataset), loader.batch_size
            if key not in self._workers and len(self._workers) < _KINDS_OF_LOADER:
                with self._watcher.device.clock.paused():
                    seconds = _EXAMINING_SECONDS[self._is_limited]
                    self._workers[key] = workers.examine(loader, seconds)
        return start(loader)

    def use(self) -> HostUse:
        activity = self._watcher.activity
        ratios = [_ratio(loop) for loop in activity.loops]
        skipped = activity.forwards * (max(ratios, default=1) - 1)
        growth = int(_rate(self._memory, _LEAST_GROWTH) * skipped)
        peak = max(resident_peak(), self._watcher.device.hollow_peak())
        self._measure_files()
        more = int(_rate(self._files, 1) * skipped + self._skipped_saves())
        held = self._held_by_workers()
        return HostUse(peak + growth, held, self._largest + more, bool(growth or held), bool(more))

    def _held_by_workers(self) -> int:
        """Persistent workers all live at once, beside those of any one other loader."""
        loops = self._watcher.activity.loops
        totals: dict[bool, list[int]] = {True: [], False: [0]}
        for found in self._workers.values():
            same = (loop for loop in loops if loop.samples == found.samples)
            passes = max((loop.passes * _ratio(loop.parent) for loop in same), default=1)
            totals[found.persist].append(found.total(passes))
        return sum(totals[True]) + max(totals[False])

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return save(*args, **kwargs)
        finally:
            with self._watcher.device.clock.paused():
                self._note_save()

    def _note_save(self) -> None:
        loops = [each.family.loop for each in self._watcher.pacer.open if each.family]
        if not loops or _now() < self._saves_due:  # one for each sample is no checkpoint
            return
        began, before = _now(), self._size
        added = self._measure_files() - before
        self._saved += added
        saves, calls = self._saves.setdefault(loops[-1], {}), self._watcher.activity.forwards
        saves[calls] = saves.get(calls, 0) + added
        self._saves_due = _now() + (_PATIENCE * (_now() - began) if len(saves) > 64 else 0)

    def _skipped_saves(self) -> float:
        """Checkpoints that replace earlier ones add nothing, and the last that were seen say so."""
        total, stated = 0.0, self._watcher.activity.saves
        for loop, saves in self._saves.items():
            each = min(list(saves.values())[1:][-2:], default=0)
            total += max(each, 0) * max((stated or len(saves) * _ratio(loop)) - len(saves), 0)
        return total

    def _measure_files(self) -> int:
        self._size = guard.written_bytes(self._scratch)
        self._largest = max(self._largest, self._size)
        return self._size


def _ratio(loop: Loop | None) -> float:
    """Of the iterations in the real run to those that ran."""
    return 1.0 if loop is None else loop.iterations / max(loop.ran, 1) * _ratio(loop.parent) or 1.0


def _rate(series: Series, least: int) -> float:
    """Bytes for each call, if there was growth in each of the last three quarters."""
    if len(series) < 5:
        return 0.0
    points = [series[(len(series) - 1) * quarter // 4] for quarter in range(1, 5)]
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(points)]
    return min(size / calls if calls and size >= least else 0.0 for calls, size in steps)
