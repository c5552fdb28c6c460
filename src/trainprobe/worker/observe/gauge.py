"""Shares one device's readings among everyone who wants the peak of their own interval."""

from trainprobe.records.activity import Reading
from trainprobe.worker.devices.base import Device


class Gauge:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._peaks: dict[object, tuple[int, int]] = {}

    def read(self, reader: object) -> Reading:
        """The figures now, with the peaks since this reader's last call."""
        with self._device.clock.paused():
            return self._read(reader)

    def moment(self) -> Reading:
        """Only the time and the count of operators, which cost nothing to ask for."""
        clock = self._device.clock
        return Reading(operators=self._device.operators(), clock=clock.now(), waited=clock.waited)

    def _read(self, reader: object) -> Reading:
        now, moment = self._device.read(), self.moment()
        now = now._replace(operators=moment.operators, clock=moment.clock, waited=moment.waited)
        self._peaks.setdefault(reader, (0, 0))
        for other, (allocated, reserved) in list(self._peaks.items()):
            self._peaks[other] = (
                max(allocated, now.peak_allocated),
                max(reserved, now.peak_reserved),
            )
        allocated, reserved = self._peaks[reader]
        self._peaks[reader] = (0, 0)
        return now._replace(peak_allocated=allocated, peak_reserved=reserved)

    def leave(self, reader: object) -> None:
        self._peaks.pop(reader, None)
