"""How a worker and its supervisor talk.

The worker writes to a few files that it opens before its protection begins. Unlike a pipe, they
never block it, and a kill in the middle of a message spoils nothing else.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.worker.launch.blame import failure
from trainprobe.worker.launch.shutdown import flush_streams

MARK = b"\0trainprobe\0"  # begins a notice in the stream that also carries the output
STACK_SIGNAL = getattr(signal, "SIGPROF", None)  # asks for the stack; scripts use SIGUSR1 and 2
_PARTIALS = ("partial-0", "partial-1")  # written in turn, so that one is always whole


@dataclass(frozen=True)
class Request:
    """One trial, and the surroundings to run it in."""

    trial: Trial[Any]
    mailbox: Path
    scratch: Path
    cwd: str
    environment: dict[str, str | None]  # changes since the server started; None removes
    path: list[str]  # the caller's sys.path, for a live payload
    preload: list[str]


def notify(*words: object) -> None:
    """Tell the supervisor something, in order with the output."""
    os.write(2, MARK + " ".join(map(str, words)).encode() + b"\n")


class Channel:
    """A task's line to the supervisor. In the program's forked children it sends nothing."""

    def __init__(self, mailbox: Path, scratch: Path) -> None:
        self.scratch = scratch
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._partials = 0
        self._files = {
            name: open(mailbox / name, "wb")  # noqa: SIM115 (open for the life of the process)
            for name in ("progress", "protection", "record", "stack", *_PARTIALS)
        }
        faulthandler.enable(self._files["stack"])
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self._files["stack"])

    def progress(self, text: str) -> None:
        """Say what the program is doing now."""
        if os.getpid() == self._pid:
            line = text.replace("\n", " ") + "\n"
            os.write(self._files["progress"].fileno(), line.encode(errors="replace"))

    def partial(self, record: Record[Any]) -> None:
        """Leave the record so far, to be used if the process never gets to finish."""
        if os.getpid() == self._pid:
            with self._lock:
                data = pickle.dumps((self._partials, record))
                self._write(_PARTIALS[self._partials % 2], data)
                self._partials += 1

    def finish(self, record: Record[Any]) -> NoReturn:
        """Send the record and end the process at once, from any thread."""
        if os.getpid() == self._pid:
            self._lock.acquire()  # for good: the first caller wins
            gc.disable()  # it would walk the whole record again and again
            try:
                data = pickle.dumps(record)
            except Exception as error:
                detail = f"This is a bug in trainprobe: its record cannot be sent ({error})."
                data = pickle.dumps(Record("raised", detail, is_our_bug=True))
            self._write("record", data)
        flush_streams()
        _exit(0)

    def fail(self, error: BaseException) -> NoReturn:
        self.finish(failure(error))

    def protected(self, protection: str) -> None:
        self._write("protection", protection.encode())

    def _write(self, name: str, data: bytes) -> None:
        file = self._files[name]
        file.seek(0)
        file.truncate()
        file.write(data)
        file.flush()


_exit = os._exit  # the program may replace it


class Mailbox:
    """The supervisor's end of a Channel."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offset = 0

    def new_progress(self) -> list[str]:
        *lines, _unfinished = self._read("progress", self._offset).split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        return [line.decode(errors="replace") for line in lines]

    def record(self) -> Record[Any] | None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.loads(self._read("record"))
        return None

    def partial(self) -> Record[Any]:
        found = [(-1, Record())]
        for name in _PARTIALS:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                found.append(pickle.loads(self._read(name)))
        return max(found, key=lambda numbered: numbered[0])[1]

    def protection(self) -> str:
        return self._read("protection").decode()

    def stack(self) -> str:
        return self._read("stack").decode(errors="replace")

    def _read(self, name: str, offset: int = 0) -> bytes:
        try:
            with open(self.folder / name, "rb") as file:
                file.seek(offset)
                return file.read()
        except FileNotFoundError:
            return b""
