"""The watcher of this process, for code that cannot be handed one."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trainprobe.worker.observe.watcher import Watcher

_watcher: Watcher | None = None


def watcher() -> Watcher | None:
    """None in other threads and in the program's child processes, which are left alone."""
    return _watcher if threading.current_thread() is threading.main_thread() else None


def set_watcher(value: Watcher | None) -> None:
    global _watcher
    _watcher = value


@contextmanager
def unwatched() -> Iterator[None]:
    """Leave the loops and loaders that begin inside alone."""
    paused = watcher()
    if paused is not None:
        set_watcher(None)
    try:
        yield
    finally:
        if paused is not None:
            set_watcher(paused)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: set_watcher(None))
