"""Running trials in worker processes, and leaving nothing behind."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from trainprobe.errors import UsageError
from trainprobe.records.changes import Size
from trainprobe.records.record import Findings, Record
from trainprobe.records.trial import Idle, Observe, Task, Trial
from trainprobe.runner.connection import Connection
from trainprobe.runner.environment import with_typed, worker_environment
from trainprobe.runner.follow import Listener, Watch
from trainprobe.runner.lanes import MOST, Lane, Lanes
from trainprobe.runner.targets import command_line
from trainprobe.units import format_duration
from trainprobe.worker.channel import Mailbox, Request
from trainprobe.worker.preload import Preloads, plan_imports
from trainprobe.worker.processes import cores
from trainprobe.worker.protect import guard
from trainprobe.worker.server import remove_root

_log = logging.getLogger(__name__)
# A trial beside it may have taken its memory, its time, or a port that it listens on.
_MAYBE_CROWDED = ("raised", "exited", "timeout", "host-memory")
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

Item = TypeVar("Item")
Made = TypeVar("Made")


def can_fork(device: str | None) -> bool:
    """A real accelerator's driver does not survive a fork, and merely importing may start it."""
    return sys.platform == "linux" and device in (None, "cpu")


class Runner:
    """Runs trials. Use it in a `with` block.

    `progress` hears what a trial is doing and `echo` gets its output, in the thread that runs it.
    """

    def __init__(self, progress: Listener = None, echo: Listener = None) -> None:
        self._progress = progress
        self._echo = echo
        self._root: Path | None = None
        self._lanes = Lanes()
        self._lock = threading.RLock()
        self._is_closed = False
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    def __enter__(self) -> "Runner":
        self._is_closed = False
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

    def each(
        self, function: Callable[[Item], Made], items: Sequence[Item]
    ) -> Generator[Made, None, None]:
        """The results in their order. The calls' trials run side by side where they can.

        Closing it ends the trials whose results have not been taken.
        """
        if len(items) < 2 or self._echo is not None:
            yield from map(function, items)
            return
        dropped = threading.Event()
        pool = ThreadPoolExecutor(
            min(cores(), MOST), "trainprobe-trial", setattr, (self._thread, "dropped", dropped)
        )
        try:
            yield from pool.map(function, items)
        except GeneratorExit:
            dropped.set()
            pool.shutdown(cancel_futures=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def expect(self, trial: Trial[Any]) -> None:
        """Several like it will follow, so have another core do their imports meanwhile."""
        if trial.gpu is not None and self._echo is None:
            self._lanes.grow(functools.partial(self._prepare, trial))

    def has_spare_lane(self, trial: Trial[Any]) -> bool:
        """Whether two like it could start at once. If not, that may be so a little later."""
        if trial.gpu is None or self._echo is not None:
            return False
        if not (is_ready := self._lanes.has_room_for_two()) and len(self._lanes.all) < 2:
            self.expect(trial)
        return is_ready

    def run(
        self,
        trial: Trial[Task[Findings]],
        *,
        why: str = "for its findings",
        scratch: Path | None = None,
    ) -> Record[Findings]:
        """Whatever happens to the program becomes the record's ending. Raises UsageError."""
        record = None
        if scratch is None and not _is_timed(trial):
            with self._lanes.shared(functools.partial(self._prepare, trial)) as lane:
                record = self._logged(lane, trial, why, scratch)
                if record.ending in _MAYBE_CROWDED and lane.is_crowded:
                    record, why = None, "to see whether it fails by itself"
        if record is None:
            with self._lanes.alone() as lane:
                record = self._logged(lane, trial, why, scratch)
        if record.ending == "usage":
            raise UsageError(record.detail)
        return record

    def _prepare(self, trial: Trial[Any], lane: Lane) -> None:
        with contextlib.suppress(CancelledError, OSError):  # the command has ended meanwhile
            self._run(lane, trial.doing(Idle()), None)

    def _logged(self, lane: Lane, trial: Trial[Any], why: str, scratch: Path | None) -> Record[Any]:
        number = next(self._numbers)
        _log.debug("Trial %d, %s: %s", number, why, _summary(trial))
        size = "".join(f" at size {each.value}" for each in trial.changes if isinstance(each, Size))
        record = self._run(lane, trial, scratch, f"trial {number} on {_where(trial)}{size}, {why}")
        if self._is_closed or self._is_dropped():  # which is what ended it, not the program
            raise CancelledError
        self._lanes.largest = max(self._lanes.largest, record.host_peak_bytes, 1)
        ending = record.ending + (f" ({record.detail})" if record.detail else "")
        _log.debug("Trial %d took %s: %s", number, format_duration(record.seconds), ending)
        return record

    def _run(
        self, lane: Lane, trial: Trial[Any], scratch: Path | None, label: str = ""
    ) -> Record[Any]:
        with contextlib.ExitStack() as cleanup:
            if scratch is None:
                scratch = self.new_scratch()
                cleanup.callback(guard.remove, scratch)
            mailbox = self._new_folder("mailbox-")
            cleanup.callback(shutil.rmtree, mailbox, ignore_errors=True)
            record = self._follow(lane, trial, scratch, mailbox, label)
            record.redirected = list(guard.redirected(scratch))
        return record

    def _follow(
        self, lane: Lane, trial: Trial[Any], scratch: Path, mailbox: Path, label: str
    ) -> Record[Any]:
        environment = worker_environment(trial.device, with_typed(trial.target.environment))
        plan = plan_imports(trial.target) if can_fork(trial.device) else Preloads()
        with self._lock:
            server = self._server(lane, trial, environment, plan)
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
        echo = None if _only_times_steps(trial) else self._echo
        progress = self._labelled(label)
        watch = Watch(trial, server, Mailbox(mailbox), progress, echo, self._is_dropped)
        try:
            server.send(mailbox / "request")
            return watch.record()
        except BaseException:
            server.close()
            watch.kill()
            raise

    def _is_dropped(self) -> bool:
        return hasattr(self._thread, "dropped") and self._thread.dropped.is_set()

    def _labelled(self, label: str) -> Listener:
        progress = self._progress
        if progress is None or not label:
            return None
        progress(label)
        return lambda text: progress(f"{label}: {text}")

    def _server(
        self, lane: Lane, trial: Trial[Any], environment: dict[str, str], plan: Preloads
    ) -> Connection:
        key = trial.device or f"virtual {trial.disguise}"
        server = lane.servers.get(key)
        # Python and the libraries read some variables once, so a typed one needs a new server.
        typed = {name: environment[name] for name in trial.target.environment}
        is_same, lane.typed[key] = lane.typed.get(key) == typed, typed
        if server is not None:
            imported_too_much = plan.exact and not server.preloaded <= set(plan.statements)
            if server.status() is None and is_same and not imported_too_much:
                return server
            server.close()
        lane.servers[key] = Connection(self._folder(), environment, can_fork(trial.device))
        return lane.servers[key]

    def _folder(self) -> Path:
        if self._is_closed:  # by Ctrl-C, while another thread still had trials to run
            raise CancelledError
        if self._root is None:
            self._root = Path(tempfile.mkdtemp(prefix="trainprobe-")).resolve()
        return self._root

    def _new_folder(self, prefix: str) -> Path:
        with self._lock:
            return Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder()))

    def _close(self) -> None:
        if os.getpid() != self._pid:  # the caller forked, and these are its parent's
            return
        with self._lock:
            self._is_closed = True
        for lane in self._lanes.all:
            for server in lane.servers.values():
                server.close()
            lane.servers.clear()
        if self._root is not None:
            remove_root(self._root)
            self._root = None

    def _terminated(self, number: int, frame: object) -> None:
        self._close()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _is_timed(trial: Trial[Any]) -> bool:
    """Whether anything that it finds depends on having the machine to itself."""
    is_simulated = trial.gpu is not None and isinstance(trial.task, Observe)
    return not is_simulated or bool(trial.task.timing and trial.task.timing.loader_seconds)


def _only_times_steps(trial: Trial[Any]) -> bool:
    """Such a run would print the program's start a second time."""
    timing = getattr(trial.task, "timing", None)
    return bool(timing and timing.steps_only)


def _where(trial: Trial[Any]) -> str:
    where = f"a virtual {trial.gpu.name}" if trial.gpu else trial.device
    ranks = f", rank {trial.world.rank} of {trial.world.size}" if trial.world and trial.gpu else ""
    return f"{where}{ranks}"


def _summary(trial: Trial[Any]) -> str:
    return ". ".join([f"{command_line(trial.target)} on {_where(trial)}", *map(str, trial.changes)])
