"""Serves the predicted clock to the program, through the `time` module."""

import functools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.worker.devices.predicted_clock import PredictedClock
from trainprobe.worker.launch.frames import is_own_file
from trainprobe.worker.protect.patching import Replacement, rebind

_CLOCKS = ("time", "perf_counter", "monotonic")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_STOPWATCHES = ("timeit.py",)  # the rest of the standard library waits for things that are real
_POLLS = 3  # sleeps at one place with nothing else between, which show that it waits for something


def serve(clock: PredictedClock) -> None:
    """Other threads and processes, and time-outs in the standard library, keep the real clock."""
    server = _Server(clock)
    pairs: list[tuple[Any, Any]] = [(time.sleep, server.sleep(time.sleep))]
    for name in _CLOCKS:
        seconds = getattr(time, name)
        origin = seconds() - clock.now()
        pairs.append((seconds, server.reader(seconds, origin, float)))
        nanoseconds = getattr(time, f"{name}_ns")
        pairs.append((nanoseconds, server.reader(nanoseconds, origin, lambda s: int(s * 1e9))))
    replacements = [(original, Replacement(original, function)) for original, function in pairs]
    rebind(replacements)
    if timeit := sys.modules.get("timeit"):  # it keeps the clock under a name of its own
        vars(timeit)["default_timer"] = time.perf_counter


class _Server:
    def __init__(self, clock: PredictedClock) -> None:
        self._clock = clock
        self._owner = os.getpid(), threading.get_ident()
        self._last_sleep: object = None
        self._polls = 0

    def reader(
        self, real: Callable[[], Any], origin: float, unit: Callable[[float], Any]
    ) -> Callable[[], Any]:
        return lambda: unit(origin + self._clock.now()) if self._is_served() else real()

    def sleep(self, real: Callable[[float], None]) -> Callable[[float], None]:
        def sleep(seconds: float) -> None:
            if not (self._is_served() and seconds > 0):
                return real(seconds)
            clock, caller = self._clock, sys._getframe(2)
            place = caller.f_code, caller.f_lasti, seconds, card.calls()
            is_again = place == self._last_sleep and not (clock.waits or clock.pauses)
            self._polls = self._polls + 1 if is_again else 1
            self._last_sleep = place
            with clock.paused():
                if self._polls >= _POLLS:
                    real(seconds)
                if clock.pauses == 1:
                    clock.spend(float(seconds), clock.host_slot)

        return sleep

    def _is_served(self) -> bool:
        is_ours = (os.getpid(), threading.get_ident()) == self._owner
        return is_ours and _sees_predictions(sys._getframe(3).f_code.co_filename)


@functools.cache
def _sees_predictions(filename: str) -> bool:
    if filename.startswith(_STDLIB) and "site-packages" not in filename:
        return filename.endswith(_STOPWATCHES)
    return not is_own_file(filename)
