"""Looks at batches where they are made, so that little has to leave a loader's workers."""

import contextlib
import functools
import math
import pickle
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, get_worker_info

from trainprobe.worker.nesting import field_of, leaves

_ENDS = 2  # values at each end of a field's range, since the outermost may be an ignored label
_COLUMNS = 40  # in a table whose columns may each have an embedding of their own
_FORMS = 3
_COUNTED = 1 << 18  # the widest range of integers that is counted rather than sorted
_HASHED = 1 << 14  # elements of a sample
_cpu = time.process_time


class Unusual(NamedTuple):
    """A value or a form that a field has had in no batch before."""

    field: str
    kind: str  # "value", "column N", "form" or "flaw"
    value: Any
    row: int | None


class Records:
    """The outermost values of each field, with whatever stands for where they were seen."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, str], dict[Any, Any]] = {}

    def copy(self) -> "Records":
        other = Records()
        other.held = {key: dict(values) for key, values in self.held.items()}
        return other

    def add(self, unusual: Unusual, holder: Any = None) -> bool:
        """Whether it is a record."""
        values = self.held.setdefault((unusual.field, unusual.kind), {})
        if unusual.value in values or (unusual.kind == "form" and len(values) == _FORMS):
            return False
        values[unusual.value] = holder
        if unusual.kind == "value" and len(values) > 2 * _ENDS:
            del values[sorted(values)[_ENDS]]
        elif unusual.kind.startswith("column") and len(values) > 1:
            del values[min(values)]
        return unusual.value in values


@dataclass
class Seen:
    """One batch."""

    samples: int
    worker: int
    cpu_seconds: float = 0.0  # that its worker has used so far
    digests: bytes = b""  # eight for each sample
    unusual: list[Unusual] = field(default_factory=list)
    flawed: list[str] = field(default_factory=list)  # the fields that are not finite
    batch: bytes | None = None  # pickled, if it is unusual and cannot be read again


class Inspector:
    """A collate function that calls the program's own, and returns what it saw."""

    def __init__(self, collate: Callable[[Any], Any], size: int | None, keeps: bool) -> None:
        """Samples are split into batches of `size`, if that is given."""
        self._collate, self._size, self._keeps = collate, size, keeps
        self._records = Records()
        self._columns: dict[str, torch.Tensor] = {}

    def __call__(self, samples: Any) -> list[Seen]:
        size = self._size
        parts = [samples[at : at + size] for at in range(0, len(samples), size)] if size else None
        if parts and len(parts) > 1 and (whole := self._all_at_once(samples)):
            found = [whole, *(Seen(0, whole.worker) for _ in parts[1:])]
        else:
            found = [self._look(self._collated(part)) for part in parts or [samples]]
        found[0].cpu_seconds = _cpu() if get_worker_info() else 0.0
        return found

    def _all_at_once(self, samples: Any) -> Seen | None:
        """Small batches are cheaper to look at together, as long as none of them is unusual."""
        if self._collate is not default_collate:
            return None
        before = self._records.copy(), dict(self._columns)
        with contextlib.suppress(Exception):
            seen = self._look(self._collated(samples))
            if not (seen.unusual or seen.flawed):
                return seen
        self._records, self._columns = before
        return None

    def _collated(self, samples: Any) -> Any:
        if self._collate is not default_collate or self._keeps:
            return self._collate(samples)
        torch.utils.data.get_worker_info = lambda: None  # or it would stack into shared memory
        try:
            return default_collate(samples)
        finally:
            torch.utils.data.get_worker_info = get_worker_info

    def _look(self, batch: Any) -> Seen:
        fields, info = list(_fields(batch)), get_worker_info()
        largest = max((tensor for _, tensor in fields), key=torch.Tensor.numel, default=None)
        seen = Seen(1 if largest is None else len(largest), info.id if info else 0)
        is_stacked = len({name for name, _ in fields}) == len(fields)
        if largest is not None and is_stacked:
            seen.digests = _digests(largest)
        for name, tensor in fields:
            for kind, value, where in self._candidates(name, tensor):
                seen.flawed += [name] * (kind == "flaw")
                if self._records.add(Unusual(name, kind, value, None)):
                    row = int(where().nonzero()[0, 0]) if where and is_stacked else None
                    seen.unusual.append(Unusual(name, kind, value, row))
        if seen.unusual and self._keeps:
            seen.batch = _pickled(batch)
        return seen

    def _candidates(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, Any, Any]]:
        yield "form", (tensor.dtype, tensor.dim(), tensor.dim() == 4 and tensor.size(1)), None
        if tensor.dtype == torch.bool or tensor.is_complex():
            return
        if tensor.dtype not in (torch.float32, torch.int64):
            tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
        low, high = (end.item() for end in torch.aminmax(tensor))
        if not (math.isfinite(low) and math.isfinite(high)):
            yield "flaw", "NaN" if math.isnan(low) else "inf", lambda: ~tensor.isfinite()
            return
        ends = [low, high] if tensor.is_floating_point() else _ends(tensor, low, high)
        for value in ends if low % 1 == high % 1 == 0 else ():  # floats may be labels too
            yield "value", value, functools.partial(torch.eq, tensor, value)
        if tensor.dim() == 2 and 1 < tensor.size(1) <= _COLUMNS and not tensor.is_floating_point():
            yield from self._column_records(name, tensor)

    def _column_records(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, Any, Any]]:
        tops = tensor.amax(0)
        before = self._columns.setdefault(name, tops - 1)
        if before.shape == tops.shape and (is_higher := tops > before).any():
            self._columns[name] = tops.maximum(before)
            for column in is_higher.nonzero().flatten().tolist():
                top = int(tops[column])
                yield f"column {column}", top, functools.partial(torch.eq, tensor[:, column], top)


def digest(value: Any) -> int:
    """Of a whole sample or batch."""
    return zlib.crc32(b"".join(_digests(tensor) for _, tensor in _fields(value)))


def _ends(tensor: torch.Tensor, low: Any, high: Any) -> list[Any]:
    if high - low < 2:
        return [low, high]
    flat = tensor.flatten()
    is_narrow = high - low < min(_COUNTED, 8 * len(flat))
    values = (flat - low).bincount().nonzero().flatten() + low if is_narrow else flat.unique()
    return values[:_ENDS].tolist() + values[-_ENDS:].tolist()


def _fields(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for path, leaf in leaves(batch, _is_array):
        if not _is_array(leaf):
            continue
        try:
            tensor = leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, device="cpu")
        except (TypeError, ValueError, RuntimeError):  # an array of text or of objects
            continue
        is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_plain and tensor.numel():
            yield field_of(path), torch.atleast_1d(tensor.detach().cpu())


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and type(value[0]) in (int, float) and type(value[-1]) is type(value[0])
    return isinstance(value, torch.Tensor) or type(value).__name__ in ("ndarray", "memmap")


def _digests(tensor: torch.Tensor) -> bytes:
    """A random sum of each row's bits, which padding with zeros leaves the same."""
    rows = tensor.reshape(len(tensor), -1)
    rows = rows[:, :: -(-rows.size(1) // _HASHED) | 1]
    if rows.is_floating_point() or rows.is_complex():
        rows = rows.real.float().contiguous().view(torch.int32)
    return array("q", (rows * _factors()[: rows.size(1)]).sum(1).tolist()).tobytes()


@functools.cache
def _factors() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (_HASHED,), generator=generator, device="cpu") * 2 + 1


def _pickled(batch: Any) -> bytes | None:
    try:
        return pickle.dumps(batch)
    except Exception:  # it could not have left a worker of the program's own either
        return None
