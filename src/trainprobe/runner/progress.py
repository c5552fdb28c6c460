"""Progress where no spinner can turn: whole lines in a log, and one changing line in a notebook."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainprobe.units import format_duration

OPENING = "trainprobe is at work"
LOG_SECONDS = 10.0
NOTEBOOK_SECONDS = 1.0


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def lines(
    write: Callable[[str], None] = _log, seconds: float = LOG_SECONDS
) -> Iterator[Callable[[str], None]]:
    """Gives a function to tell what is going on. A quick command writes nothing."""
    latest, began, done = "starting", time.monotonic(), threading.Event()

    def hear(text: str) -> None:
        nonlocal latest
        latest = text

    def keep_writing() -> None:
        while not done.wait(seconds):
            write(f"{OPENING} ({format_duration(round(time.monotonic() - began))}): {latest}")

    writer = threading.Thread(target=keep_writing, name="trainprobe-progress", daemon=True)
    writer.start()
    try:
        yield hear
    finally:
        done.set()
        writer.join()  # or its last line could follow the report


class CellStatus:
    """The verdicts so far and a line of progress, in a cell's output until the result is there."""

    def __init__(self) -> None:
        from IPython.display import display

        self._verdicts: list[str] = []
        self._handle = display({"text/plain": OPENING}, raw=True, display_id=True)

    def add(self, verdict: str) -> None:
        self._verdicts.append(verdict)
        self.write(OPENING)

    def write(self, line: str) -> None:
        self._handle.update({"text/plain": "\n".join([*self._verdicts, line])}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


def is_notebook() -> bool:
    """Whether a kernel runs this code. Merely importing ipykernel does not make it so."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
