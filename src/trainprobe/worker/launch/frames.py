"""Telling the user's code from ours and from libraries'."""

import functools
import os
import sysconfig
import traceback
from pathlib import Path

_OURS = str(Path(__file__).resolve().parents[2]) + os.sep
_STDLIB = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__))
)
_INSTALLED = {"site-packages", "dist-packages"}
_NATIVE = (".pyx", ".pxd", ".pxi", ".c", ".so", ".pyd")


@functools.cache
def is_own_file(filename: str) -> bool:
    """Whether the file is part of trainprobe."""
    return os.path.isabs(filename) and os.path.realpath(filename).startswith(_OURS)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether code with this file name is the user's own. Notebook cells are."""
    if not filename or filename.startswith("<") or filename.endswith(_NATIVE):
        return False
    # Both spellings count: some installers fill site-packages with links.
    paths = (filename, os.path.realpath(filename)) if os.path.isabs(filename) else (filename,)
    if any(path.startswith(_STDLIB) or _INSTALLED & set(path.split(os.sep)) for path in paths):
        return False
    return not is_own_file(filename)


def format_traceback(error: BaseException) -> str:
    """The traceback that Python would print, causes included, without trainprobe's frames."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        link = pending.pop()
        link.stack[:] = _without_ours(link.stack)
        linked = [link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ())]
        pending += [other for other in linked if other is not None]
    return "".join(summary.format())


def _without_ours(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    kept = []
    ours = False
    for frame in stack:
        # The import system's frames are ours when we called it.
        ours = is_own_file(frame.filename) or (ours and frame.filename.startswith("<frozen "))
        if not ours:
            kept.append(frame)
    return kept
