"""Surveys each loader that the program opens, and gives the program its most unusual batches.

Only the program knows what it does to a label on the way to the loss. So no value is judged where
it is read: the batches with the outermost ones take the place of ordinary batches.
"""

import pickle
import sys
import time
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainprobe.records.checks import DataRead
from trainprobe.records.site import Site
from trainprobe.records.wording import count, listed
from trainprobe.worker.observe import current
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.batches import length_of
from trainprobe.worker.pace.budget import PATIENCE
from trainprobe.worker.processes import cores
from trainprobe.worker.tasks.check.whole_run.apart import apart
from trainprobe.worker.tasks.check.whole_run.survey import GRACE, Survey, Suspect, survey

_MOST_LOADERS = 12
_STARTING = 8.0  # seconds, for workers and for a first batch that is slow
_LEAST = 0.15  # of the time for one loader, once that for all of them is spent
_ALWAYS_RUN = 8  # batches; no loader is thinned to fewer
_COMMON = 0.5  # of the batches
_UNLABELLED = (255, -1)  # by custom; with no loss to refuse them, nothing shows that they are wrong
_now = time.perf_counter  # the real one


@dataclass(eq=False)
class Source:
    dataset: Any
    site: Site | None
    survey: Survey | None  # None if it gave no answer in time
    role: Literal["training", "validation", "other"] = "other"

    def __str__(self) -> str:
        role = "" if self.role == "other" else f"{self.role} "
        return f"the {role}data{f' at {self.site}' if self.site else ''}"


class Loaders:
    def __init__(self, watcher: Watcher, seconds: float) -> None:
        """`seconds` are for each loader, and twice that for all."""
        self.sources: dict[object, Source] = {}
        self.fed: list[tuple[Source, Suspect]] = []  # lately, since libraries read ahead
        self.given: list[tuple[Source, Suspect]] = []  # ever, without their batches
        self.seconds = 0.0
        self.watcher, self._each = watcher, seconds
        self._is_reading = False
        self._kept: list[Any] = []  # so that the ids in the keys stay theirs

    def open(self, loader: DataLoader[Any], batches: Any) -> Any:
        if self._is_reading:
            return batches
        key = _key(loader)
        if key not in self.sources and len(self.sources) < _MOST_LOADERS:
            self._kept.append(loader.sampler)
            source = Source(loader.dataset, self.watcher.places.site(), self._survey(loader))
            self.sources[key] = source
        return (
            _Feeding(self, self.sources[key], loader, batches) if key in self.sources else batches
        )

    def holder(self, value: Any) -> str:
        """The sample with this value, among those that the program has been given."""
        # Labels are often counted from 1 in the data, and from 0 in the loss. A library that
        # accumulates gradients may have taken the batch long ago.
        fed, given = self.fed, self.given
        for near, batches in ((value, fed), (value + 1, fed), (value, given), (value - 1, fed)):
            for source, suspect in reversed(batches):
                if near in suspect.samples:
                    return f"{suspect.samples[near]} of {source}"
        return ""

    def last_fed(self) -> str:
        """The unusual samples that the program has just been given."""
        if not self.fed:
            return ""
        source, suspect = self.fed[-1]
        odd = [name for value, name in suspect.samples.items() if isinstance(value, tuple)]
        names = dict.fromkeys(name for name in odd if name.startswith("sample"))
        return f"{listed(list(names or dict.fromkeys(suspect.samples.values())), 3)} of {source}"

    def untried(self) -> int:
        used = (each.survey for each in self.sources.values() if each.role != "other")
        return sum(len(s.suspects) for s in used if s and s.batches > _ALWAYS_RUN)

    def reads(self) -> list[DataRead]:
        return [
            DataRead(each.role, each.site and str(each.site), s.samples, s.read, s.seconds)
            for each in self.sources.values()
            if (s := each.survey)
        ]

    def findings(self, handles_flaws: bool) -> tuple[list[str], list[str]]:
        """The faults and the warnings."""
        faults, warnings = [], []
        for source in self.sources.values():
            if (found := source.survey) is None:
                continue
            if found.error and not found.is_hopeless:
                faults.append(f"In {source}: {found.error}")
            for name, flaw in found.flaws.items():
                is_common = found.flawed[name] > max(_COMMON * found.batches, 1)
                if handles_flaws or is_common:  # then it is a mask, or `finite` has failed
                    warnings.append(f"In {source}: {flaw} The program seems to allow for that.")
                else:
                    faults.append(f"In {source}: {flaw} Drop that sample, or fill in the value.")
            if found.repeats:
                warnings.append(f"The workers that load {source} {found.repeats}")
        return faults, [*warnings, *self._overlaps()]

    def unknown_labels(self, low: int, high: int, classes: int, ignored: int) -> list[str]:
        """Labels of a validation that computes no loss, given those that the training's was given.

        Several unknown ones are the identities of a retrieval task.
        """
        surveys = [(each, each.survey) for each in self.sources.values() if each.survey]
        fields = {
            name
            for source, found in surveys
            for name, ends in found.ends.items()
            if source.role == "training" and (ends[0], ends[-1]) == (low, high)
        }
        faults = []
        for source, found in surveys:
            for name in fields if source.role == "validation" else ():
                ends = found.ends.get(name, [])
                outside = {end for end in ends if not 0 <= end < classes} - {ignored, low, high}
                if len(outside) == 1 < len(ends) and (label := outside.pop()) not in _UNLABELLED:
                    faults.append(
                        f"The label {label} in {found.names[name, label]} of {source} is outside "
                        f"the 0 to {classes - 1:,} that the model is trained for. Mend the label."
                    )
        return faults

    def _overlaps(self) -> list[str]:
        """Only until the next training data, since another fold trains on what this one scores."""
        sources = [each for each in self.sources.values() if each.survey and each.role != "other"]
        trained = [at for at, each in enumerate(sources) if each.role == "training"]
        if not trained:
            return []
        training = sources[trained[0]]
        scored = [each for each in sources[: [*trained, None][1]] if each is not training]
        found = []
        for source in scored:
            assert training.survey and source.survey
            ours, theirs = (_as_tensor(each.survey) for each in (source, training))
            distinct = ours.unique()
            shared = int(torch.isin(distinct, theirs).sum())
            is_for_a_score = shared == len(distinct) and len(scored) > 1  # of the training itself
            if shared and not is_for_a_score:
                found.append(
                    f"{shared:,} of {count(len(distinct), 'sample')} read from {source} are also "
                    f"in {training}, which flatters the score. Split the data once, before use."
                )
        return found

    def _survey(self, loader: DataLoader[Any]) -> Survey | None:
        watcher, began = self.watcher, _now()
        seconds = min(self._each, max(2 * self._each - self.seconds, _LEAST * self._each))
        watcher.say("reading the data")
        device = watcher.device
        can_fork = sys.platform == "linux" and (device.is_simulated or device.kind == "cpu")
        self._is_reading = True
        try:
            with current.unwatched(), device.clock.paused():
                if can_fork:
                    patience = PATIENCE * GRACE * seconds + _STARTING
                    return apart(lambda: survey(loader, seconds, cores()), patience)
                # A stream that is read here may have nothing left for the program.
                is_stream = isinstance(loader.dataset, IterableDataset) and not loader.num_workers
                return None if is_stream else survey(loader, seconds, 0)
        finally:
            self._is_reading = False
            self.seconds += _now() - began


class _Feeding:
    """Stands in for a loader's iterator."""

    def __init__(
        self, loaders: Loaders, source: Source, loader: DataLoader[Any], batches: Any
    ) -> None:
        self._loaders, self._source, self._batches = loaders, source, batches
        self._start = loaders.watcher.pacer.work()
        self._given, self._length, self._was_fed = 0, length_of(loader), False

    def __iter__(self) -> "_Feeding":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        if "_batches" not in vars(self):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __next__(self) -> Any:
        loaders, source = self._loaders, self._source
        _, backwards, forwards = (
            now - then for now, then in zip(loaders.watcher.pacer.work(), self._start, strict=True)
        )
        if source.role != "training" and (backwards or forwards) and self._given < 4:
            source.role = "training" if backwards else "validation"
        batch = next(self._batches)
        self._given += 1
        waiting = source.survey.suspects if source.survey else []
        is_for_the_program = forwards and not loaders.watcher.device.clock.pauses
        if waiting and is_for_the_program and self._given != self._length:
            suspect = waiting.pop(0)
            loaders.fed = [*loaders.fed[-1:], (source, suspect)]
            loaders.given.append((source, suspect._replace(batch=b"")))
            self._was_fed = True
            return pickle.loads(suspect.batch)
        loaders.fed = loaders.fed[-1:] * self._was_fed
        self._was_fed = False
        return batch


def _key(loader: DataLoader[Any]) -> object:
    """The same for a loader that is built again in each epoch, around the same data."""
    dataset = loader.dataset
    parts: list[Any] = [getattr(loader.sampler, "indices", None)]
    for value in getattr(dataset, "__dict__", {"": dataset}).values():
        parts += value if type(value) is tuple else [value]
    ids = tuple(id(part) for part in parts if hasattr(part, "__len__") and part is not None)
    return type(dataset), length_of(dataset), ids or id(dataset)


def _as_tensor(found: Survey | None) -> torch.Tensor:
    if found is None or not found.digests:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(found.digests, dtype=torch.int64)
