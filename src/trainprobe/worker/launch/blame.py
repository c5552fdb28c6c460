"""Telling an exception that is trainprobe's fault from one that is the program's."""

import dis
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from trainprobe.errors import Bug, UsageError
from trainprobe.records.record import Record
from trainprobe.worker.launch.frames import is_own_file

# Our stand-ins raise what torch would, and pass the program's arguments on to native code.
_ON_ITS_BEHALF = ("RAISE", "RERAISE", "CALL", "PRECALL", "FOR_ITER", "GET_ITER", "YIELD", "IMPORT")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def our_bug(error: BaseException) -> BaseException | None:
    """The failure of our own code behind this error, even if the program wrapped it."""
    for link in causes(error):
        if isinstance(link, Bug) or _failed_in_our_code(link):
            return link
    return None


def failure(error: BaseException) -> Record[Any]:
    """The record for an exception that the user's program did not raise."""
    if isinstance(error, UsageError):
        return Record("usage", str(error))
    detail = f"This is a bug in trainprobe, not in the program: {type(error).__name__}: {error}"
    return Record("raised", detail, "".join(traceback.format_exception(error)), is_our_bug=True)


def is_about_values(error: BaseException) -> bool:
    """Whether the same line could have got through with other numbers, such as real scores."""
    return isinstance(error, ArithmeticError | LookupError | ValueError | AssertionError)


def failed_step(error: BaseException) -> str:
    """The name of the instruction that raised it, in its innermost frame of Python."""
    if (last := _innermost(error)) is None:
        return ""
    steps = dis.get_instructions(last.tb_frame.f_code)
    return [step.opname for step in steps if step.offset <= last.tb_lasti][-1]


def _innermost(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last


def _failed_in_our_code(error: BaseException) -> bool:
    last = _innermost(error)
    if last is None or not is_own_file(last.tb_frame.f_code.co_filename):
        return False
    # torch's own errors also come through the operators that we apply to its tensors.
    if not isinstance(error, Exception) or isinstance(error, RuntimeError | OSError):
        return False
    return not failed_step(error).startswith(_ON_ITS_BEHALF)
