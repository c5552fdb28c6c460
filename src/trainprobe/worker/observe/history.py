"""Keeps the record of a run from growing with its length.

The beginning is kept whole, because steps are timed there. Of the rest, only the spans that
hold a record are kept, with the allocations that were alive in them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from trainprobe.records.activity import Activity, Allocation, Span
from trainprobe.worker.devices.base import Device

_EARLY = {False: 2000, True: 200}  # spans, by whether they are of evaluation
_EARLY_ALLOCATIONS = 60_000
_EARLY_UPDATES = 6  # which are kept whatever they take
_MOST_EARLY = 20_000
_RESTARTS = 8  # of the beginning, after an OOM that the program caught
_BETWEEN = 4000  # spans, and
_BETWEEN_ALLOCATIONS = 50_000  # allocations, from one clearing to the next
_RISE = 1.05  # in a phase's peak, from one span that is kept for the chart to the next


class History:
    def __init__(self, activity: Activity, device: Device) -> None:
        self._activity, self._device = activity, device
        self._early = {False: 0, True: 0}
        self._is_open = True
        self._since = 0, 0  # the updates and allocations when the beginning began
        self._limits = _BETWEEN, _EARLY_ALLOCATIONS + _BETWEEN_ALLOCATIONS

    @property
    def is_full(self) -> bool:
        spans, allocations = self._limits
        return len(self._activity.spans) > spans or self._device.recorded() > allocations

    def add(self, span: Span) -> None:
        span.is_early = self._is_early(span)
        self._activity.spans.append(span)
        if self.is_full:
            self.clear()

    def begin_again(self) -> None:
        if len(self._activity.failures) <= _RESTARTS:
            self._early, self._is_open = {False: 0, True: 0}, True
            self._since = self._activity.updates, self._device.recorded()

    def clear(self) -> None:
        activity, spans = self._activity, self._activity.spans
        since = activity.failures[-1].span if activity.failures else -1
        wanted = {span.serial for span in _telling(spans, since)}
        activity.spans = [span for span in spans if span.is_early or span.serial in wanted]
        if len(activity.spans) < len(spans):
            self._device.forget(_keeper(spans, activity.spans))
        self._limits = (
            len(activity.spans) + _BETWEEN,
            self._device.recorded() * 3 // 2 + _BETWEEN_ALLOCATIONS,
        )

    def _is_early(self, span: Span) -> bool:
        scores, (updates, allocations) = span.phase == "evaluation", self._since
        self._early[scores] += 1
        is_light = self._device.recorded() - allocations < _EARLY_ALLOCATIONS
        has_room = self._early[scores] <= _EARLY[scores] and is_light
        if scores:
            return has_room or self._early[scores] <= _EARLY_UPDATES
        is_needed = span.update - updates < _EARLY_UPDATES and self._early[False] < _MOST_EARLY
        self._is_open &= has_room or (is_needed and (span.update - updates < 3 or is_light))
        return self._is_open


def _telling(spans: list[Span], failure: int) -> Iterator[Span]:
    best: dict[object, Span] = {}
    charted: dict[str, int] = {}
    for span in spans:
        end, is_exact = span.end, span.is_exact
        kind = span.phase, is_exact, span.is_later_epoch, span.serial > failure
        for field in ("peak_allocated", "peak_reserved", "projected", "outside"):
            if getattr(end, field) > getattr(best.setdefault((kind, field), span).end, field):
                best[kind, field] = span
        if is_exact and end.peak_allocated > _RISE * charted.get(span.phase, 0):
            charted[span.phase] = end.peak_allocated
            yield span
    yield from best.values()
    yield spans[-1]


def _keeper(everything: list[Span], kept: list[Span]) -> Callable[[Allocation], bool]:
    begins, ends = [s.begin.tick for s in kept], [s.end.tick for s in kept]
    all_ends = [span.end.tick for span in everything]

    def keep(allocation: Allocation) -> bool:
        first = bisect_left(ends, allocation.born)
        if first == len(ends) or allocation.born > begins[first]:
            return True
        if allocation.died is not None and allocation.died <= begins[first]:
            return False
        if not allocation.role:  # its own span is going, and with it what it was for
            phase = everything[bisect_left(all_ends, allocation.born)].phase
            allocation.role = (
                "activations" if phase in ("inputs", "forward", "evaluation") else "other"
            )
        return True

    return keep
