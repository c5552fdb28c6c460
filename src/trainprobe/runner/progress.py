"""Progress as whole lines, for a log or a notebook."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainprobe.units import format_duration

OPENING = "trainprobe is at work"
_SECONDS = 10.0


@contextmanager
def lines() -> Iterator[Callable[[str], None]]:
    """Gives a function to tell what is going on. A quick command prints nothing."""
    latest, began, done = "starting", time.monotonic(), threading.Event()

    def hear(text: str) -> None:
        nonlocal latest
        latest = text

    def write() -> None:
        while not done.wait(_SECONDS):
            took = format_duration(round(time.monotonic() - began))
            print(f"{OPENING} ({took}): {latest}", file=sys.stderr, flush=True)

    threading.Thread(target=write, name="trainprobe-progress", daemon=True).start()
    try:
        yield hear
    finally:
        done.set()
