"""Divides the run into spans, each in one phase."""

import time

from trainprobe.records.activity import Activity, Phase, Span
from trainprobe.worker.devices.base import Device
from trainprobe.worker.hooks.places import Places
from trainprobe.worker.observe.gauge import Gauge


class Phases:
    def __init__(self, activity: Activity, device: Device, gauge: Gauge, places: Places) -> None:
        self.current: Phase = "setup"
        self._activity = activity
        self._device = device
        self._gauge = gauge
        self._places = places
        self._begin()

    def enter(self, phase: Phase) -> None:
        if phase != self.current:
            self.split()
            self.current = phase

    def split(self) -> None:
        """End the current span, and go on in the same phase."""
        self._device.synchronize()
        seconds = time.perf_counter() - self._began
        with self._device.clock.paused():
            reading, census = self._gauge.read(self), self._device.census()
            self._activity.spans.append(
                Span(self.current, self._update, reading, seconds, self._site, census)
            )
            self._begin()

    def _begin(self) -> None:
        self._update = self._activity.updates
        self._site = self._places.site()
        self._began = time.perf_counter()
