"""Starting our own processes, and ending everything that they started."""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path

import psutil

_PACKAGES = str(Path(__file__).resolve().parents[2])
_PATIENCE_SECONDS = 10.0
_JANITOR_SECONDS = 3.0

# -c puts the working folder on sys.path, where a user's random.py would break our imports.
_BOOTSTRAP = """\
import sys
sys.path[:1] = [entry for entry in sys.path[:1] if entry]
import importlib, importlib.util
_, packages, module, *args = sys.argv
if not importlib.util.find_spec("trainprobe"): sys.path.append(packages)
importlib.import_module(module).main(*args)"""


def python_command(module: str, *args: str) -> list[str]:
    """The command that calls `module.main(*args)` in a new interpreter."""
    return [sys.executable, "-u", "-c", _BOOTSTRAP, _PACKAGES, module, *args]


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return list(process.children(recursive=True))
    except psutil.Error:
        return []


def kill_group(pid: int) -> None:
    """Kill the process group that `pid` leads, which holds even its orphans."""
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def kill_descendants(parent: psutil.Process) -> None:
    """Kill them and wait until they are gone, along with any that they fork meanwhile."""
    start = time.monotonic()
    victims: set[psutil.Process] = set()
    while (waited := time.monotonic() - start) < _PATIENCE_SECONDS:
        victims = {process for process in (*victims, *descendants(parent)) if is_alive(process)}
        if not victims:
            break
        for process in victims:
            with contextlib.suppress(psutil.Error):
                if waited > _JANITOR_SECONDS or not _is_janitor(process):
                    process.kill()
        time.sleep(0.002)
    if parent.pid == os.getpid() and hasattr(os, "WNOHANG"):
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _is_janitor(process: psutil.Process) -> bool:
    """These free the others' shared memory and semaphores, and then leave by themselves."""
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return "resource_tracker import main" in command or "torch_shm_manager" in command
    return False


def cores() -> int:
    """That this process may use, within a container's quota too."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1
