"""Times the program's updates, and knows the shape that each one had."""

import statistics
import time
from typing import Any, NamedTuple

from trainprobe.records.checks import Probe
from trainprobe.worker.nesting import tensors
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.values import shape_text


class _Input(NamedTuple):
    elements: int
    shape: str


class Laps:
    def __init__(self, session: Session[Any]) -> None:
        self.first_ended: float | None = None
        self._session = session
        self._began: float | None = None
        self._inputs: dict[int, _Input] = {}  # the largest in this update, by model
        self._done: list[tuple[float, dict[int, _Input], float | None]] = []

    def __len__(self) -> int:
        return len(self._done)

    @property
    def seconds(self) -> float:
        """Of a typical update."""
        return statistics.median([lap[0] for lap in self._done[1:] or self._done] or [0.0])

    def begin(self) -> None:
        self._began = self._began or self._now()

    def given(self, model: object, args: Any, kwargs: Any) -> None:
        found = tensors((args, kwargs))
        new = _Input(sum(tensor.numel() for tensor in found.values()), shape_text(found))
        self._inputs[id(model)] = max(new, self._inputs.get(id(model), new))

    def end(self, loss: float | None) -> None:
        now = self._now()
        self._done.append((now - (self._began or now), self._inputs, loss))
        self._began, self._inputs, self.first_ended = now, {}, self.first_ended or now

    def probe(self, model: object) -> Probe | None:
        """Of the largest input, since that is the one whose memory was measured."""
        inputs = [lap[1].get(id(model)) for lap in self._done]
        if (largest := max(filter(None, inputs), default=None)) is None:
            return None
        like = [index for index, each in enumerate(inputs) if each == largest]
        times = [self._done[index][0] for index in like if index]
        warmup = self._done[0][0] if like[0] == 0 else None
        steady, loss = statistics.median(times) if times else None, self._done[like[-1]][2]
        return Probe("as trained", largest.shape, warmup, steady, loss, self._session.peak_bytes())

    def _now(self) -> float:
        """Without the time that watching it has taken."""
        self._session.device.synchronize()
        return time.perf_counter() - self._session.hooks.overhead
