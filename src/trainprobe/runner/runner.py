"""Running trials in worker processes, and leaving nothing behind."""

import contextlib
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.records.record import Findings, Record
from trainprobe.records.trial import Task, Trial
from trainprobe.runner.connection import Connection
from trainprobe.runner.environment import with_typed, worker_environment
from trainprobe.runner.follow import Listener, Watch
from trainprobe.runner.targets import command_line
from trainprobe.units import format_duration
from trainprobe.worker.channel import Mailbox, Request
from trainprobe.worker.preload import Preloads, plan_imports
from trainprobe.worker.protect import guard
from trainprobe.worker.server import remove_root

_log = logging.getLogger(__name__)
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def can_fork(device: str | None) -> bool:
    """A real accelerator's driver does not survive a fork, and merely importing may start it."""
    return sys.platform == "linux" and device in (None, "cpu")


class Runner:
    """Runs trials one at a time. Use it in a `with` block.

    `progress` hears what a trial is doing and `echo` gets its output, both in the calling thread.
    """

    def __init__(self, progress: Listener = None, echo: Listener = None) -> None:
        self._progress = progress
        self._echo = echo
        self._root: Path | None = None
        self._servers: dict[str | None, Connection] = {}
        self._typed: dict[str, dict[str, str]] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._count = 0

    def __enter__(self) -> "Runner":
        # Elsewhere, and after SIGKILL, the servers notice that we are gone and clean up.
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, self._terminated)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._close()
        except KeyboardInterrupt:  # an impatient second Ctrl-C
            self._close()
            raise
        finally:
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) == self._terminated:
                    with contextlib.suppress(ValueError):  # left from another thread
                        signal.signal(number, signal.SIG_DFL)

    def new_scratch(self) -> Path:
        """A scratch that several trials can share, to see each other's files."""
        return self._new_folder("scratch-")

    def run(
        self,
        trial: Trial[Task[Findings]],
        *,
        why: str = "for its findings",
        scratch: Path | None = None,
    ) -> Record[Findings]:
        """Whatever happens to the program becomes the record's ending. Raises UsageError."""
        with self._lock, contextlib.ExitStack() as cleanup:
            self._count += 1
            _log.debug("Trial %d, %s: %s", self._count, why, _summary(trial))
            if scratch is None:
                scratch = self.new_scratch()
                cleanup.callback(guard.remove, scratch)
            mailbox = self._new_folder("mailbox-")
            cleanup.callback(shutil.rmtree, mailbox, ignore_errors=True)
            record = self._run(trial, scratch, mailbox)
            record.redirected = list(guard.redirected(scratch))
            took = format_duration(record.seconds)
            ending = record.ending + (f" ({record.detail})" if record.detail else "")
            _log.debug("Trial %d took %s: %s", self._count, took, ending)
        if record.ending == "usage":
            raise UsageError(record.detail)
        return record

    def _run(self, trial: Trial[Any], scratch: Path, mailbox: Path) -> Record[Any]:
        environment = worker_environment(trial.device, with_typed(trial.target.environment))
        plan = plan_imports(trial.target) if can_fork(trial.device) else Preloads()
        server = self._server(trial, environment, plan)
        changes = {
            name: environment.get(name)
            for name in environment.keys() | server.environment.keys()
            if environment.get(name) != server.environment.get(name)
        }
        path = [] if trial.target.payload is None else [os.path.abspath(p) for p in sys.path]
        imports = [statement for statement in plan.statements if statement not in server.preloaded]
        server.preloaded.update(imports)
        request = Request(trial, mailbox, scratch, os.getcwd(), changes, path, imports)
        (mailbox / "request").write_bytes(pickle.dumps(request))
        watch = Watch(trial, server, Mailbox(mailbox), self._progress, self._echo)
        try:
            server.send(mailbox / "request")
            return watch.record()
        except BaseException:
            server.close()
            watch.kill()
            raise

    def _server(self, trial: Trial[Any], environment: dict[str, str], plan: Preloads) -> Connection:
        key = trial.device or f"virtual {trial.disguise}"
        server = self._servers.get(key)
        # Python and the libraries read some variables once, so a typed one needs a new server.
        typed = {name: environment[name] for name in trial.target.environment}
        is_same, self._typed[key] = self._typed.get(key) == typed, typed
        if server is not None:
            imported_too_much = plan.exact and not server.preloaded <= set(plan.statements)
            if server.status() is None and is_same and not imported_too_much:
                return server
            server.close()
        self._servers[key] = Connection(self._folder(), environment, can_fork(trial.device))
        return self._servers[key]

    def _folder(self) -> Path:
        if self._root is None:
            self._root = Path(tempfile.mkdtemp(prefix="trainprobe-")).resolve()
        return self._root

    def _new_folder(self, prefix: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder()))

    def _close(self) -> None:
        if os.getpid() != self._pid:  # the caller forked, and these are its parent's
            return
        for server in self._servers.values():
            server.close()
        self._servers.clear()
        if self._root is not None:
            remove_root(self._root)
            self._root = None

    def _terminated(self, number: int, frame: object) -> None:
        self._close()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _summary(trial: Trial[Any]) -> str:
    where = f"a virtual {trial.gpu.name}" if trial.gpu else trial.device
    ranks = f", rank {trial.world.rank} of {trial.world.size}" if trial.world and trial.gpu else ""
    return ". ".join([f"{command_line(trial.target)} on {where}{ranks}", *map(str, trial.changes)])
