"""Describes a crash, so that the supervisor can tell whether a shortcut of ours caused it."""

import dis
import os
import re
import traceback
from typing import Any, Literal

from torch import nn

from trainprobe.records.activity import Activity
from trainprobe.records.check_trials import Crash
from trainprobe.worker.launch.blame import causes
from trainprobe.worker.launch.frames import is_user_file
from trainprobe.worker.observe.watcher import Watcher

_ADDRESS = re.compile(r"0x[0-9a-f]+|/trainprobe-\S+|\[Errno \d+\]")
_MISSING = (NameError, KeyError, OSError, StopIteration)
_BY_VALUES = re.compile(
    r"empty|at least one|class|zero-size|0 sample|\bnan\b|\binf|probabilit|constraint|converge"
    r"|singular|definite",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w:.])\d+")
_LAYERS = os.path.dirname(nn.__file__) + os.sep


def describe(error: BaseException, watcher: Watcher, fed: str) -> Crash:
    """`fed` names the unusual samples that the program was last given."""
    message = _ADDRESS.sub("", str(error))
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    fed = fed if any(name.startswith(_LAYERS) for name in files) else ""
    place = f"{type(error).__name__} {watcher.places.site_of(error)}"
    return Crash(place, message, _kind(error, message, watcher.activity), fed=fed)


def _kind(
    error: BaseException, message: str, activity: Activity
) -> Literal["test", "count", "absence", "other"]:
    if isinstance(error, SystemExit | AssertionError) or _is_raised_by_the_program(error):
        return "test"
    is_missing = any(isinstance(link, _MISSING) for link in causes(error))
    is_numbered = isinstance(error, KeyError | OSError) and re.search(r"\d", message)
    is_counted = set(map(int, _NUMBER.findall(message))) & _thinned_counts(activity)
    is_by_values = isinstance(error, ValueError | RuntimeError) and _BY_VALUES.search(message)
    if isinstance(error, ArithmeticError | IndexError) or is_numbered or is_counted or is_by_values:
        return "count"
    return "absence" if is_missing or "None" in message else "other"


def _thinned_counts(activity: Activity) -> set[int]:
    """Numbers that an error would name, if it were about a list that thinning has left short."""
    counts = {activity.updates} if activity.shortened else set()
    for loop in activity.loops:
        counts |= {loop.ran, loop.iterations, loop.length or 0} if loop.cut else set()
    return {number + beside for number in counts for beside in (0, 1) if number > 4}


def _is_raised_by_the_program(error: BaseException) -> bool:
    last: Any = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_user_file(last.tb_frame.f_code.co_filename):
        return False
    steps = dis.get_instructions(last.tb_frame.f_code)
    return [step.opname for step in steps if step.offset <= last.tb_lasti][-1].startswith("RAISE")
