"""Following one trial from its request to its record."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil

from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.runner.connection import Connection
from trainprobe.runner.memory import MemoryWatch
from trainprobe.runner.output import Output
from trainprobe.worker import endings
from trainprobe.worker.channel import STACK_SIGNAL, Mailbox
from trainprobe.worker.processes import kill_descendants, kill_group

Listener = Callable[[str], None] | None

_IMPORT_SECONDS = 300.0  # the least time allowed for imports, which --timeout does not count
_DYING_SECONDS = 15.0


class Watch:
    def __init__(
        self,
        trial: Trial[Any],
        server: Connection,
        mailbox: Mailbox,
        progress: Listener,
        echo: Listener,
        is_dropped: Callable[[], bool],
    ) -> None:
        self._trial = trial
        self._server = server
        self._mailbox = mailbox
        self._progress = progress
        self._echo = echo
        self._is_dropped = is_dropped
        self._output = Output()
        limit = trial.memory_bytes if trial.device == "cpu" else None
        self._memory = MemoryWatch(server.process, limit)
        self._worker: psutil.Process | None = None
        self._cause: endings.Cause | None = None
        self._start = time.monotonic()
        self._deadline = self._start + max(trial.timeout, _IMPORT_SECONDS)

    def record(self) -> Record[Any]:
        """Wait for the trial to end."""
        status = self._wait()
        self._relay_progress()
        record = self._mailbox.record()
        cause = None
        if record is None:
            record = self._mailbox.partial()
            cause = self._cause or endings.died(status, self._mailbox.stack())
        if record.ending != "usage" and (excess := self._memory.over_limit()):
            cause = endings.outgrew_memory(excess, self._mailbox.stack())  # even between looks
        if cause is not None:
            record.ending, record.detail = cause.ending, cause.detail
            record.traceback = cause.traceback
        record.output = self._output.text()
        record.seconds = time.monotonic() - self._start
        record.host_peak_bytes = max(record.host_peak_bytes, self._memory.peak)
        record.protection = self._mailbox.protection()
        return record

    def _wait(self) -> int:
        next_look = 0.0
        cleaning = False  # what the leftover processes say as they are ended is only noise
        while True:
            match self._server.receive(self._memory.interval):
                case str(text) if not cleaning:
                    self._output.add(text)
                    if self._echo is not None:
                        self._echo(text)
                case ["started", pid]:
                    self._start = time.monotonic()
                    self._deadline = self._start + self._trial.timeout
                    with contextlib.suppress(psutil.Error):
                        self._worker = psutil.Process(int(pid))
                case ["cleaning"]:
                    cleaning = True
                case ["ended", status, peak]:
                    self._memory.peak = max(self._memory.peak, int(peak))
                    return int(status)
                case ["gone"]:
                    return self._abandon()
                case None if self._server.status() is not None:
                    return self._abandon()
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + self._memory.interval
                if not self._look():
                    return self._abandon()

    def _look(self) -> bool:
        """Stop the worker if it is past a limit. False if the server has stopped answering."""
        self._relay_progress()
        late = time.monotonic() > self._deadline
        if self._cause is not None:
            return not late
        if self._worker is None:
            if late:
                self._cause = endings.Cause("timeout", "Importing the program's libraries hung.")
            return not late
        if late:
            self._cause = endings.timed_out(self._trial.timeout, self._stop(self._worker, 1.0))
        elif self._is_dropped():
            self._cause = endings.Cause("stopped", "Its result was no longer wanted.")
            self._stop(self._worker, 0)
        elif reason := self._memory.look(self._worker):
            self._cause = endings.outgrew_memory(reason, self._stop(self._worker, 0.02))
        return True

    def _stop(self, worker: psutil.Process, patience: float) -> str:
        """Ask the worker where it is, kill it, and return its answer."""
        with contextlib.suppress(psutil.Error):
            if STACK_SIGNAL is not None:
                worker.send_signal(STACK_SIGNAL)
                deadline = time.monotonic() + patience
                dump = ""
                while time.monotonic() < deadline:
                    time.sleep(patience / 20)
                    earlier, dump = dump, self._mailbox.stack()
                    if dump and dump == earlier:
                        break
        with contextlib.suppress(psutil.Error):
            worker.kill()
        self._deadline = time.monotonic() + _DYING_SECONDS
        return self._mailbox.stack()

    def _abandon(self) -> int:
        """The server is dead or stuck, so its cleaning up falls to us."""
        self.kill()
        self._server.close()
        return self._server.status() or 1

    def kill(self) -> None:
        if self._worker is not None:
            kill_descendants(self._worker)
            kill_group(self._worker.pid)

    def _relay_progress(self) -> None:
        if self._progress is not None:
            for text in self._mailbox.new_progress():
                self._progress(text)
