"""Explaining a worker that ended without sending its record."""

import linecache
import re
import signal
from dataclasses import dataclass

from trainprobe.records.record import Ending
from trainprobe.worker.launch.frames import is_own_file, is_user_file

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_HINTS = {
    "SIGKILL": " The system does that when the machine runs out of memory.",
    "SIGBUS": " A full /dev/shm can cause that: try fewer data-loader workers.",
}


@dataclass(frozen=True)
class Cause:
    ending: Ending
    detail: str
    traceback: str = ""


def timed_out(seconds: float, dump: str) -> Cause:
    place, stack = read_dump(dump)
    detail = f"The program was still running after {seconds:g} s{place}."
    return Cause("timeout", f"{detail} If it needs longer, raise --timeout.", stack)


def outgrew_memory(detail: str, dump: str) -> Cause:
    return Cause("host-memory", detail, read_dump(dump)[1])


def died(status: int, dump: str) -> Cause:
    """`status` is negative for a signal."""
    if status == 0:
        return Cause("exited", "The program ended its process abruptly, by os._exit or exec.")
    if status > 0:
        return Cause("exited", f"The program exited with status {status}.")
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    place, stack = read_dump(dump)
    return Cause("killed", f"The program was killed by {name}{place}.{_HINTS.get(name, '')}", stack)


def read_dump(dump: str) -> tuple[str, str]:
    """The user's innermost line in faulthandler's dump, and that thread's stack."""
    # The main thread is listed last. The thread that took the signal matters most.
    threads = dump.split("\n\n")[::-1]
    threads.sort(key=lambda text: "Current thread" not in text)
    stacks = [frames for text in threads if (frames := _frames(text))]
    for frames in stacks:
        for file, line, _ in frames:
            if is_user_file(file):
                return f", at {file}, line {line}", _format(frames)
    return "", _format(stacks[0]) if stacks else ""


def _frames(text: str) -> list[tuple[str, int, str]]:
    frames = [(_unescape(file), int(line), name) for file, line, name in _FRAME.findall(text)]
    return [frame for frame in frames if frame[0] != "<string>" and not is_own_file(frame[0])]


def _unescape(name: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), name)


def _format(frames: list[tuple[str, int, str]]) -> str:
    lines = ["Stack (most recent call last):"]
    for file, line, name in reversed(frames):
        lines.append(f'  File "{file}", line {line}, in {name}')
        linecache.checkcache(file)
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines) + "\n"
