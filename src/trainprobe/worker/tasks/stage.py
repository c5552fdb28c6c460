"""The task that times a preparation stage: a user's function that makes one sample."""

import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.records.record import Record
from trainprobe.records.stage import Call, StageRun, TimeStage
from trainprobe.records.trial import Trial
from trainprobe.records.wording import nearest
from trainprobe.worker.channel import Channel
from trainprobe.worker.jobs.loading import import_file
from trainprobe.worker.launch.frames import first_line

_SUCCESSES = 6  # to wait for, the first being the warm-up
_PATIENCE = 5  # times the usual, for a function that is slow or often fails
_MOST_CALLS = 2_000
_NOTHING = "returned None"


def time_stage(trial: Trial[TimeStage], channel: Channel) -> Record[StageRun]:
    channel.progress(f"timing {trial.target.name}")
    began = time.perf_counter()
    function = _load(trial.target.name)
    run = StageRun(import_seconds=time.perf_counter() - began)
    spent, successes = 0.0, 0
    while len(run.calls) < _MOST_CALLS:
        run.calls.append(call := _call(function, len(run.calls)))
        spent, successes = spent + call.seconds, successes + (call.failure in ("", _NOTHING))
        if spent > trial.task.seconds * (1 if successes >= _SUCCESSES else _PATIENCE):
            break
    if all(call.failure for call in run.calls):  # it keeps its samples elsewhere, as in files
        run.calls = [c._replace(failure="") if c.failure == _NOTHING else c for c in run.calls]
    return Record(findings=run)


def _load(name: str) -> Callable[[int], Any]:
    file, _, attribute = name.rpartition(":")
    try:
        module = import_file(Path(file), {})
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"--stage {name}: importing {file} {_describe(error)}. Fix that, and keep the "
            'file\'s own work under `if __name__ == "__main__":`.'
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        hint = nearest(attribute, vars(module))
        raise UsageError(f"--stage {name}: {file} defines no function {attribute}.{hint}")
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if not any(test(function) for test in lazy):
        if _takes(function):
            return lambda index: function()
        if _takes(function, 0):
            return function
    raise UsageError(
        f"--stage {name}: pass a plain function that makes one sample when it is called as "
        f"{attribute}() or {attribute}(index)."
    )


def _takes(function: Callable[..., Any], *arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _call(function: Callable[[int], Any], index: int) -> Call:
    began = time.perf_counter()
    try:
        made = function(index)
        failure = _NOTHING if made is None else "returned False" if made is False else ""
    except (Exception, SystemExit) as error:
        failure = _describe(error)
    return Call(time.perf_counter() - began, failure)


def _describe(error: BaseException) -> str:
    message = first_line(error)[:200].rstrip(".")
    return f"raised {type(error).__name__}" + (f": {message}" if message else "")
