"""Reads a loader's data without the model, on all the cores."""

import itertools
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from trainprobe.records.wording import count
from trainprobe.worker.pace.batches import length_of
from trainprobe.worker.pace.budget import Budget
from trainprobe.worker.tasks.check.whole_run import workers
from trainprobe.worker.tasks.check.whole_run.batching import Batching, origin
from trainprobe.worker.tasks.check.whole_run.inspecting import Inspector, Records, Seen

GRACE = 1.5  # times the limit, for data that would be finished by then
_FEW = 8  # batches, which are not worth starting workers for
_MOST_FED = 24
_TASK = 0.05  # seconds
_LARGEST_TASK = 1024  # samples
_now = time.perf_counter  # the real one


class Suspect(NamedTuple):
    """A batch for the program to be given, and the sample that has each of its unusual values."""

    batch: bytes
    samples: dict[Any, str]


@dataclass
class Survey:
    samples: int | None = None
    read: int = 0
    batches: int = 0
    seconds: float = 0.0
    error: str = ""
    is_hopeless: bool = False  # no sample could be read at all
    flaws: dict[str, str] = field(default_factory=dict)  # a sentence for each field
    flawed: Counter[str] = field(default_factory=Counter)  # batches, by field
    ends: dict[str, list[int]] = field(default_factory=dict)  # of each field of integers, in order
    names: dict[tuple[str, int], str] = field(default_factory=dict)  # of the samples with those
    suspects: list[Suspect] = field(default_factory=list)
    digests: "array[int]" = field(default_factory=lambda: array("q"))
    repeats: str = ""  # what its workers have in common


def survey(loader: DataLoader[Any], seconds: float, cores: int) -> Survey:
    """`cores` is 0 where the data set may only be read as the program reads it."""
    began = _now()
    if isinstance(loader.dataset, IterableDataset):
        found = _read_stream(loader, seconds)
    else:
        found = _Indexed(loader, seconds).read(cores)
    found.seconds = _now() - began
    if loader.num_workers > 1 and not (found.error or found.repeats):
        found.repeats = workers.repeated_randomness(loader)
    return found


def _spent(budget: Budget, seen: Seen) -> float:
    """Seconds of the busiest process, which may be the worker that read this batch."""
    return max(budget.seconds(), seen.cpu_seconds)


class _Holder(NamedTuple):
    number: int  # of the batch
    row: int | None
    batch: bytes | None


class _Indexed:
    def __init__(self, loader: DataLoader[Any], seconds: float) -> None:
        self._loader, self._batching = loader, Batching(loader)
        self._seconds = seconds
        self._own = min(loader.num_workers, 1)
        self._together = 1  # batches in a worker's task

    def read(self, cores: int) -> Survey:
        own, batching = self._loader.num_workers, self._batching
        parallel = max(cores, self._own) if cores and batching.count > _FEW else own
        found, records, failed = self._pass(batching.order(), parallel, keeps=False)
        # An open file that workers share gives errors and nonsense that the program never meets.
        holders = (holder for values in records.held.values() for holder in values.values())
        numbers = list(dict.fromkeys(holder.number for holder in holders))[::-1]
        again, records, confirmed = self._pass(failed or numbers, self._own, keeps=True)
        if (
            parallel
            and not own
            and not confirmed
            and (failed or (found.flawed and not again.flawed))
        ):
            return self.read(0)
        if confirmed:
            found.error, found.is_hopeless = self._explain(confirmed[0], again.error, found.read)
        elif failed:  # by chance, as a random crop may
            found.error = f"A batch raises {found.error}"
        self._place_forms(records)
        _conclude(found, records, self._name)
        found.samples = batching.samples if batching.is_whole else None
        found.read = min(found.read, batching.samples)
        return found

    def _pass(
        self, numbers: Iterable[int], processes: int, keeps: bool
    ) -> tuple[Survey, Records, list[int]]:
        """Also gives the batches among which one raised."""
        batching, found, records = self._batching, Survey(), Records()
        asked: deque[list[int]] = deque()
        tasks, self._together = self._tasks(iter(numbers), asked), 1
        inspector = Inspector(self._loader.collate_fn, batching.size, keeps)
        budget = Budget(self._seconds)
        budget.start()
        try:
            with workers.read(self._loader, inspector, processes, tasks) as batches:
                for seens in batches:
                    for number, seen in zip(asked.popleft(), seens, strict=True):
                        _note(found, records, seen, number)
                        found.read += batching.length(number)
                    if not keeps and not self._pace(found.batches, _spent(budget, seens[0])):
                        break
        except Exception as error:
            found.error = workers.described(error)
            return found, records, asked[0] if asked else []
        return found, records, []

    def _tasks(self, numbers: Iterator[int], asked: deque[list[int]]) -> Iterator[Any]:
        batching = self._batching
        while task := list(itertools.islice(numbers, self._together)):
            asked.append(task)
            parts = [batching.keys(number) for number in task]
            yield [key for part in parts for key in part] if batching.size else parts[0]

    def _pace(self, done: int, spent: float) -> bool:
        """Send quick batches to a worker several at a time. False once the time is up."""
        if size := self._batching.size:
            self._together = max(min(int(_TASK * done / spent), _LARGEST_TASK // size), 1)
        return spent < self._seconds or spent * self._batching.count / done < GRACE * self._seconds

    def _explain(self, number: int, error: str, read: int) -> tuple[str, bool]:
        """Tell a sample that raises from samples that do not go together."""
        batching = self._batching
        if not batching.is_automatic:
            return f"{_opening(self._name(number, 0))} raises {error}", not read
        keys = list(batching.keys(number))
        forms = workers.each_alone(self._loader, keys)
        if raised := [row for row, form in enumerate(forms) if isinstance(form, Exception)]:
            name, cause = (
                _opening(self._name(number, raised[0])),
                workers.described(forms[raised[0]]),
            )
            fix = "Mend that sample, or leave it out of the data set."
            return f"{name} raises {cause} {fix}", not read and len(raised) == len(keys)
        usual, odd = _odd_one(forms)
        if odd is None:
            return f"The batch of {self._name(number, 0)} does not collate: {error}", False
        return (
            f"{_opening(self._name(number, odd))} is {forms[odd]} where others are {usual}, "
            f"so its batch does not collate: {error} Resize, pad or convert it in the data set."
        ), False

    def _place_forms(self, records: Records) -> None:
        """Stacking gives a whole batch the dtype of one odd sample."""
        for (_, kind), values in records.held.items():
            if kind == "form" and len(values) > 1 and self._batching.is_automatic:
                for form, holder in values.items():
                    keys = list(self._batching.keys(holder.number))
                    _, row = _odd_one(workers.each_alone(self._loader, keys))
                    values[form] = holder._replace(row=row)

    def _name(self, number: int, row: int | None) -> str:
        batching, dataset = self._batching, self._loader.dataset
        keys = list(batching.keys(number)) if batching.is_automatic else [batching.keys(number)]
        row = row if batching.is_automatic else 0
        if row is None or row >= len(keys):
            shown = ", ".join(str(key) for key in keys[:8])
            return f"one of the samples {shown}{' and more' * (len(keys) > 8)}"
        holder, key = origin(dataset, keys[row])
        inner = f" (index {key} of its {type(holder).__name__})"
        return f"sample {keys[row]}{inner * (holder is not dataset)}"


def _read_stream(loader: DataLoader[Any], seconds: float) -> Survey:
    found, records, firsts = Survey(), Records(), dict[int, list[bytes]]()
    inspector = Inspector(loader.collate_fn, None, keeps=True)
    budget = Budget(seconds)
    budget.start()
    try:
        with workers.read(loader, inspector, loader.num_workers, None) as batches:
            for (seen,) in batches:
                _note(found, records, seen, found.batches)
                found.read += seen.samples
                if len(own := firsts.setdefault(seen.worker, [])) < workers.COMPARED:
                    own.append(seen.digests)
                if _spent(budget, seen) > seconds:
                    found.samples = length_of(loader.dataset)
                    break
            else:
                found.samples = found.read
    except Exception as error:
        found.error = (
            f"After {count(found.read, 'sample')} the stream raises {workers.described(error)}"
        )
        found.is_hopeless = not found.read
    size = loader.batch_size if loader.num_workers < 2 else None

    def name(number: int, row: int | None) -> str:
        if size and row is not None:
            return f"sample {number * size + row} of the stream"
        return f"batch {number + 1} of the stream"

    _conclude(found, records, name)
    found.repeats = workers.repeated_samples(firsts)
    return found


def _odd_one(forms: list[Any]) -> tuple[Any, int | None]:
    """The usual form, and the first that is another."""
    usual, _ = Counter(forms).most_common(1)[0]
    return usual, next((row for row, form in enumerate(forms) if form != usual), None)


def _note(found: Survey, records: Records, seen: Seen, number: int) -> None:
    found.batches += 1
    found.digests.frombytes(seen.digests)
    found.flawed.update(set(seen.flawed))
    for unusual in seen.unusual:
        records.add(unusual, _Holder(number, unusual.row, seen.batch))


def _conclude(found: Survey, records: Records, name: Callable[[int, int | None], str]) -> None:
    suspects: dict[int, Suspect] = {}
    for (where, kind), values in sorted(records.held.items(), key=lambda item: item[0][1])[::-1]:
        for value, holder in values.items():
            sample = name(holder.number, holder.row)
            if kind == "value" and isinstance(value, int):
                found.ends[where], found.names[where, value] = sorted(values), sample
            if kind == "flaw":
                part = f" in its field {where}" if where else ""
                found.flaws.setdefault(where, f"{_opening(sample)} holds {value}{part}.")
            elif holder.batch is not None and (kind != "form" or len(values) > 1):
                suspect = suspects.setdefault(holder.number, Suspect(holder.batch, {}))
                suspect.samples.setdefault(value, sample)
    found.suspects = list(suspects.values())[:_MOST_FED]


def _opening(text: str) -> str:
    return text[:1].upper() + text[1:]
