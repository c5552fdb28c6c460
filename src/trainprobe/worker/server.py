"""The server: it does the slow imports once, and starts one child for each trial.

It also outlives a supervisor that is killed, just long enough to clean up after it. It starts no
thread and runs no operator, since either would make a fork unsafe.
"""

import ctypes
import gc
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NoReturn

import psutil

from trainprobe.worker import child
from trainprobe.worker.channel import Channel, Request, notify
from trainprobe.worker.launch.blame import failure
from trainprobe.worker.launch.shutdown import flush_streams
from trainprobe.worker.preload import preload
from trainprobe.worker.processes import is_alive, kill_descendants, kill_group, python_command
from trainprobe.worker.protect import guard

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_WAKE_SECONDS = 0.25

Poll = Callable[[], tuple[int, int] | None]  # the exit status and peak bytes, once it has ended


def main(supervisor: str, root: str, method: str) -> NoReturn:
    requests = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGTERM, _terminated)
    if sys.platform == "linux":  # adopt orphans, so that no daemon of the program's escapes
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    abandoned = False
    try:
        _Server(psutil.Process(int(supervisor)), requests, method == "fork").serve()
    except (EOFError, BrokenPipeError, psutil.NoSuchProcess):
        abandoned = True
    finally:
        kill_descendants(psutil.Process())
        if abandoned:
            remove_root(Path(root))
    os._exit(0)


def remove_root(root: Path) -> None:
    """Delete a runner's folder, with every scratch in it."""
    for scratch in root.glob("scratch-*"):
        guard.remove(scratch)
    shutil.rmtree(root, ignore_errors=True)


def _terminated(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # leaves through the cleanup


class _Server:
    def __init__(self, supervisor: psutil.Process, requests: BinaryIO, forking: bool) -> None:
        self._supervisor = supervisor
        self._requests = requests
        self._forking = forking
        self._prepared = False

    def serve(self) -> None:
        while True:
            path = self._requests.readline().rstrip(b"\n")
            if not path:
                raise EOFError
            status, peak = self._run(os.fsdecode(path))
            notify("ended", status, peak)

    def _run(self, path: str) -> tuple[int, int]:
        pid, poll = self._fork(path) if self._forking else self._spawn(path)
        with _waiter(pid) as wait:
            while (ended := poll()) is None:
                if not is_alive(self._supervisor):
                    raise EOFError
                wait()
        notify("cleaning")
        kill_descendants(psutil.Process())
        kill_group(pid)
        return ended

    def _spawn(self, path: str) -> tuple[int, Poll]:
        process = subprocess.Popen(python_command("trainprobe.worker.child", path))
        return process.pid, lambda: None if process.poll() is None else (process.returncode, 0)

    def _fork(self, path: str) -> tuple[int, Poll]:
        request: Request = pickle.loads(Path(path).read_bytes())
        error = self._import(request)
        flush_streams()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about BLAS's idle threads, which handle forks
            pid = os.fork()
        if pid:
            return pid, lambda: _reap(pid)
        try:
            self._requests.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if error is not None:
                Channel(request.mailbox, request.scratch).finish(failure(error))
            child.run(request, prepared=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _import(self, request: Request) -> Exception | None:
        gc.disable()  # imports make many objects and little garbage
        try:
            if not self._prepared:
                child.prepare(request.trial)
                self._prepared = True
            preload(request.preload)
            task = request.trial.task.entry.partition(":")[0]
            if task.startswith("trainprobe."):
                preload([f"import {task}"])
        except Exception as error:
            return error
        finally:
            gc.freeze()  # or each child's collector would copy every page that it visits
            gc.enable()
        return None


@contextmanager
def _waiter(pid: int) -> Iterator[Callable[[], object]]:
    """Sleeps until the process ends, or a while. Waking often would disturb a timed CPU run."""
    try:
        handle = os.pidfd_open(pid)
    except (AttributeError, OSError):
        handle = None
    if handle is None:
        yield lambda: time.sleep(_POLL_SECONDS)
        return
    try:
        yield lambda: select.select([handle], [], [], _WAKE_SECONDS)
    finally:
        os.close(handle)


def _reap(pid: int) -> tuple[int, int] | None:
    """Adopted orphans are reaped too, as init would: the program may wait for them to vanish."""
    while True:
        ended, status, usage = os.wait4(-1, os.WNOHANG)
        if not ended:
            return None
        if ended == pid:
            return os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024
