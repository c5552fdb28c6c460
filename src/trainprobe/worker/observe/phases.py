"""Divides the run into spans, each in one phase."""

import time
from collections.abc import Callable

from trainprobe.records.activity import Activity, Phase, Reading, Span
from trainprobe.records.loops import INPUT, OTHER, SAVING, TRAINING, VALIDATION
from trainprobe.worker.devices.base import Device
from trainprobe.worker.hooks.places import Places
from trainprobe.worker.observe.history import History

_SLOTS = {
    "forward": TRAINING,
    "backward": TRAINING,
    "optimizer": TRAINING,
    "evaluation": VALIDATION,
    "saving": SAVING,
}
_DOING = {
    "setup": "setting up",
    "inputs": "between steps",
    "evaluation": "evaluating",
    "saving": "saving",
    "between epochs": "between epochs",
    "after training": "after training",
}
_now = time.perf_counter  # the real one


class Phases:
    def __init__(self, activity: Activity, device: Device, places: Places) -> None:
        self.current: Phase = "setup"
        self.serial = 0
        self.history = History(activity, device)
        self.is_later_epoch = False
        # Given a span's peak, returns the bytes that skipped iterations would have added to it.
        self.on_peak: Callable[[int], int] = lambda peak: 0
        self._activity = activity
        self._device = device
        self._places = places
        # Between steps, a real device's time is the host's. A simulated one's is its uploads.
        self._slots = _SLOTS | {"inputs": TRAINING if device.is_simulated else OTHER}
        self._wall = _now()
        self._carried: Reading | None = None
        self._projected = self._forwards = 0
        self._begin, self._update, self._site = Reading(), 0, places.site()

    def enter(self, phase: Phase) -> None:
        if phase != self.current:
            self.split()
            self.rename(phase)

    def rename(self, phase: Phase) -> None:
        """The current span turns out to be of this phase."""
        self.current = phase
        self._device.clock.slot = self._slots.get(phase, OTHER)

    def project(self, peak: int) -> None:
        """Iterations that are being skipped would have reached this."""
        self._projected = max(self._projected, peak)

    def retract(self) -> None:
        """What was projected has turned out to level off."""
        for span in self._activity.spans:
            if span.ballast:
                span.end = span.end._replace(projected=max(span.end.projected - span.ballast, 0))
                span.ballast = 0

    def peek(self) -> Reading:
        """The figures now, with the peaks since the span began."""
        with self._device.clock.paused():
            now, before = self._device.read(), self._carried
        if before is not None:
            now = now._replace(
                peak_allocated=max(now.peak_allocated, before.peak_allocated),
                peak_reserved=max(now.peak_reserved, before.peak_reserved),
                projected=max(now.projected, before.projected),
            )
        self._carried = now
        return now

    def moment(self) -> tuple[int, float, float]:
        """The last three fields of a Reading. Skipped iterations are not on this clock."""
        times, skipped = self._device.clock.times, self._device.clock.skipped
        return self._device.operators(), sum(times) - sum(skipped), times[INPUT] - skipped[INPUT]

    def _spend_wall(self) -> None:
        spent, now = self._activity.wall_seconds, _now()
        name = _DOING.get(self.current, "in training steps")
        spent[name], self._wall = spent.get(name, 0) + now - self._wall, now

    def split(self) -> None:
        """End the current span, and go on in the same phase."""
        device = self._device
        with device.clock.paused():
            now = self.peek() if self._carried else device.read()
            peak = max(now.peak_allocated, now.projected)
            extra = self.on_peak(peak)
            projected = max(peak + extra if extra else now.projected, self._projected)
            operators, clock, waited = self.moment()
            end = now._replace(projected=projected, operators=operators, clock=clock, waited=waited)
            span = Span(self.current, self.serial, self._update, self._begin, end, self._site)
            span.calls, span.census = device.take_calls(), device.census()
            span.forwards, self._forwards = (
                self._activity.forwards - self._forwards,
                self._activity.forwards,
            )
            span.ballast = projected - now.projected
            span.is_later_epoch = self.is_later_epoch
            self.history.add(span)
            self._spend_wall()
            self.serial += 1
            self._carried, self._projected = None, 0
            self._begin, self._update = end, self._activity.updates
            self._site = self._places.site() if span.is_early else None
