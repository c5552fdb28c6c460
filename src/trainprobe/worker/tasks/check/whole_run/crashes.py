"""Describes a crash, so that the supervisor can tell whether a shortcut of ours caused it."""

import linecache
import os
import re
import symtable
import traceback
from typing import Literal

from torch import linalg, nn

from trainprobe.records.activity import Activity
from trainprobe.records.check_trials import Crash
from trainprobe.worker.launch.blame import causes, failed_step, is_about_values
from trainprobe.worker.launch.frames import is_user_file
from trainprobe.worker.observe.watcher import Watcher

_ADDRESS = re.compile(r"0x[0-9a-f]+|/trainprobe-\S+|\[Errno \d+\]")
_MISSING = (NameError, KeyError, OSError, StopIteration)
# torch gives nearly all its errors one type, so only their words say that values caused them.
_BY_VALUES = re.compile(r"empty|numel\(\) == 0|0 elements|size 0|\bnan\b|probabilit|out of range")
_NUMBER = re.compile(r"(?<![\w:.])\d+")
_LAYERS = os.path.dirname(nn.__file__) + os.sep


def describe(error: BaseException, watcher: Watcher, fed: str) -> Crash:
    """`fed` names the unusual samples that the program was last given."""
    message = _ADDRESS.sub("", str(error))
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    is_in_a_layer = any(name.startswith(_LAYERS) for name in files)
    place = f"{type(error).__name__} {watcher.places.site_of(error)}"
    kind = _kind(error, message, files[-1] if files else "", watcher.activity)
    return Crash(place, message, kind, fed=fed if is_in_a_layer else "")


def _kind(
    error: BaseException, message: str, file: str, activity: Activity
) -> Literal["test", "count", "absence", "other"]:
    """`file` is where it was raised."""
    step = failed_step(error) if is_user_file(file) else ""
    if isinstance(error, SystemExit | AssertionError) or step.startswith("RAISE"):
        return "test"
    numbers = set(map(int, _NUMBER.findall(message)))
    if numbers & _thinned_counts(activity):
        return "count"
    if step.startswith(("UNPACK", "FORMAT")) and isinstance(error, ValueError):
        return "count" if 0 in numbers else "other"  # only an empty list could be our doing
    if isinstance(error, KeyError | OSError):
        return "count" if re.search(r"\d", message) else "absence"
    if isinstance(error, RuntimeError):
        is_by_values = isinstance(error, linalg.LinAlgError) or bool(_BY_VALUES.search(message))
    else:  # a layer's own ValueError is about shapes
        is_shape = isinstance(error, ValueError) and file.startswith(_LAYERS)
        is_by_values = is_about_values(error) and not is_shape
    if is_by_values:
        return "count"
    is_missing = any(isinstance(link, _MISSING) for link in causes(error)) or "None" in message
    return "absence" if is_missing and not _is_misspelt(error, file) else "other"


def _thinned_counts(activity: Activity) -> set[int]:
    """Numbers that an error would name, if it were about a list that thinning has left short."""
    counts = {activity.updates} if activity.shortened else set()
    for loop in activity.loops:
        counts |= {loop.ran, loop.iterations, loop.length or 0} if loop.cut else set()
    return {number + beside for number in counts for beside in (0, 1) if number > 4}


def _is_misspelt(error: BaseException, file: str) -> bool:
    """Whether it is about a name that no line of its file would define, had that line run."""
    if type(error) is not NameError or not error.name or not file.endswith(".py"):
        return False
    if not (source := "".join(linecache.getlines(file))):
        return False
    tables = [symtable.symtable(source, file, "exec")]
    for table in tables:
        tables += table.get_children()
    uses = (table.lookup(error.name) for table in tables if error.name in table.get_identifiers())
    return not any(use.is_assigned() or use.is_imported() for use in uses)
