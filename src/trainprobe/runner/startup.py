"""Times what a real run does before its first line of work, and a forked trial does not."""

import functools
import os
import re
import subprocess
import tempfile
import time

from trainprobe.records.trial import Trial
from trainprobe.runner.environment import worker_environment
from trainprobe.runner.runner import can_fork
from trainprobe.worker.preload import plan_imports, preload
from trainprobe.worker.processes import python_command
from trainprobe.worker.queueing import RunQueue

_ALWAYS = ("import torch", "import torch._dynamo")
_PATIENCE = 300


def import_seconds(trial: Trial) -> float:
    """For a new interpreter to import what the trial's process had been given, and to exit."""
    preloaded = plan_imports(trial.target).statements if can_fork(trial.device) else []
    return _timed(tuple(dict.fromkeys([*_ALWAYS, *preloaded])))


def main(*statements: str) -> None:
    preload(list(statements))
    print(f"queued={RunQueue().seconds():f}")


@functools.cache
def _timed(statements: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as folder:
        began = time.perf_counter()
        try:
            run = subprocess.run(
                python_command(__name__, *statements),
                cwd=folder,
                env=worker_environment(None, os.environ),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return _PATIENCE
        queued = re.search(rb"queued=([\d.]+)", run.stdout)  # behind other processes
        return time.perf_counter() - began - (float(queued[1]) if queued else 0)
