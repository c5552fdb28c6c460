"""The watcher of this process, for code that cannot be handed one."""

import os
import threading
from typing import Any

_watcher: Any = None


def watcher() -> Any:
    """None in other threads and in the program's child processes, which are left alone."""
    return _watcher if threading.current_thread() is threading.main_thread() else None


def set_watcher(value: Any) -> None:
    global _watcher
    _watcher = value


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: set_watcher(None))
