"""The supervisor's handle on one server process."""

import codecs
import contextlib
import os
import queue
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainprobe.worker.channel import MARK
from trainprobe.worker.processes import kill_descendants, python_command

Notice = list[str]  # ["started", pid], ["cleaning"], ["ended", status, peak bytes], or ["gone"]
_BACKLOG = 256  # chunks of output; beyond it the program waits, as it would for a terminal


class Connection:
    def __init__(self, root: Path, environment: dict[str, str], forking: bool) -> None:
        self.environment = environment
        self.preloaded: set[str] = set()
        self._events: queue.Queue[str | Notice] = queue.Queue(_BACKLOG)
        self._closed = False
        method = "fork" if forking else "spawn"
        self._popen = subprocess.Popen(
            python_command("trainprobe.worker.server", str(os.getpid()), str(root), method),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the supervisor, which then ends the rest
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.process = psutil.Process(self._popen.pid)
        threading.Thread(target=self._read, name="trainprobe-output", daemon=True).start()

    def status(self) -> int | None:
        return self._popen.poll()

    def send(self, request: Path) -> None:
        assert self._popen.stdin is not None
        with contextlib.suppress(OSError):  # a dead server is noticed by whoever waits for it
            self._popen.stdin.write(os.fsencode(request) + b"\n")

    def receive(self, timeout: float) -> str | Notice | None:
        """The next piece of output or notice."""
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(psutil.Error):
            self.process.suspend()  # so that it forks nothing more, but still adopts orphans
        kill_descendants(self.process)
        self._popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(5)
        assert self._popen.stdin is not None
        self._popen.stdin.close()

    def _read(self) -> None:
        assert self._popen.stdout is not None
        with self._popen.stdout as stream:
            for event in split_stream(iter(lambda: stream.read(65536), b"")):
                while not self._closed:
                    with contextlib.suppress(queue.Full):
                        self._events.put(event, timeout=0.1)
                        break


def split_stream(chunks: Iterator[bytes]) -> Iterator[str | Notice]:
    """Separate notices from output, wherever the chunks happen to be cut."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    held = b""
    for chunk in chunks:
        held += chunk
        while held:
            start = held.find(MARK)
            if start < 0:
                tails = range(max(0, len(held) - len(MARK)), len(held))
                start = next((at for at in tails if MARK.startswith(held[at:])), len(held))
            if text := decode(held[:start]):
                yield text
            notice, newline, rest = held[start:].partition(b"\n")
            if not newline:
                held = notice
                break
            yield notice[len(MARK) :].decode(errors="replace").split()
            held = rest
    yield ["gone"]
