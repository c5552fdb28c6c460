"""What Python does after a program's last line, done without ending the process."""

import atexit
import contextlib
import functools
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from trainprobe.worker.launch.frames import format_traceback

_GRACE_SECONDS = 1.0


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the program may have closed or replaced any of them
            stream.flush()  # type: ignore[union-attr]


class Shutdown:
    """Collects the exit handlers that are registered from now on, apart from the worker's own."""

    def __init__(self) -> None:
        self._handlers: list[functools.partial[Any]] = []
        self._threads = set(threading.enumerate())
        self._real = atexit.register, atexit.unregister
        vars(atexit).update(register=self._register, unregister=self._unregister)

    def run(self, failed: bool) -> None:
        """Wait for threads, call the handlers, and wait for child processes.

        After a failure the waits are short: a stranded thread must not turn it into a timeout.
        """
        deadline = time.monotonic() + _GRACE_SECONDS if failed else None
        if self._running_threads() and not failed:
            _announce_shutdown()
        while (threads := self._running_threads()) and _left(deadline) != 0:
            threads[0].join(_left(deadline))
        while self._handlers:
            try:
                self._handlers.pop()()
            except BaseException as error:
                print("Exception ignored in atexit callback:", file=sys.stderr)
                print(format_traceback(error), end="", file=sys.stderr)
        vars(atexit).update(register=self._real[0], unregister=self._real[1])
        for process in multiprocessing.active_children():
            # A manager's server only ends when multiprocessing's own handler tells it to.
            if not process.daemon and "Manager-" not in process.name:
                process.join(_left(deadline))
        flush_streams()

    def _running_threads(self) -> list[threading.Thread]:
        return [t for t in threading.enumerate() if not t.daemon and t not in self._threads]

    def _register(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # These two tear down the whole process, and the task still has work to do in it.
        if getattr(function, "__module__", None) in ("weakref", "multiprocessing.util"):
            return self._real[0](function, *args, **kwargs)
        self._handlers.append(functools.partial(function, *args, **kwargs))
        return function

    def _unregister(self, function: Callable[..., Any]) -> None:
        self._handlers = [handler for handler in self._handlers if handler.func != function]
        self._real[1](function)


def _announce_shutdown() -> None:
    """End idle executors and wake threads that wait for the main one, then allow new ones."""
    threading._shutdown()  # type: ignore[attr-defined]
    vars(threading)["_SHUTTING_DOWN"] = False
    for name, flag in (("thread", "_shutdown"), ("process", "_global_shutdown")):
        if module := sys.modules.get(f"concurrent.futures.{name}"):
            setattr(module, flag, False)


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
