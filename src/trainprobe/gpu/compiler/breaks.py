"""What Dynamo makes of the Python in compiled code, without Dynamo.

It cannot trace a call that acts on the world outside. And it cannot resume inside a loop, so a
function whose loop holds a break runs eagerly, while the functions that it calls are compiled.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

_ACTING = frozenset(
    ("logging", "warnings", "time", "datetime", "gc", "io", "posix", "nt", "json", "pickle",
     "hashlib", "subprocess", "tqdm", "psutil")
)  # fmt: skip
_ACTING_BUILTINS = ("print", "input", "breakpoint")
_KNOWN_TO_DYNAMO = _ACTING | {"torch", "numpy", "trainprobe", *sys.stdlib_module_names}


@contextlib.contextmanager
def watching(on_break: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Report each call that Dynamo cannot trace, by its name and the frame that makes it."""

    def see(frame: Any, event: str, builtin: Any) -> None:
        caller = frame if event == "c_call" else event == "call" and frame.f_back
        if caller and _is_traced(caller.f_globals.get("__name__")):
            name = _acting_builtin(builtin) if builtin else _acting_function(frame)
            if name and not _is_excused(name):
                on_break(name, caller)

    if sys.getprofile() is not None:  # the program's own profiler, or an outer region
        yield
        return
    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(None)


def callers(frame: FrameType | None, root: FrameType) -> list[FrameType]:
    """The frames that Dynamo traces, out to the region's start. None at all within an import."""
    found = []
    while frame is not None and frame is not root:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return []
        if _is_traced(frame.f_globals.get("__name__")):
            found.append(frame)
        frame = frame.f_back
    return found


def is_in_loop(frame: FrameType) -> bool:
    return any(start <= frame.f_lasti <= end for start, end in _loops(frame.f_code))


@functools.cache
def _loops(code: CodeType) -> list[tuple[int, int]]:
    jumps = (op for op in dis.get_instructions(code) if op.opcode in (*dis.hasjrel, *dis.hasjabs))
    return [(jump.argval, jump.offset) for jump in jumps if jump.argval < jump.offset]


@functools.cache
def _is_traced(module: Any) -> bool:
    """Whether Dynamo reads the module's code, rather than having rules for its functions."""
    return _package(module) not in _KNOWN_TO_DYNAMO


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _acting_builtin(function: Any) -> str:
    name, module = function.__name__, function.__module__
    if module is None:  # a method
        owner = function.__self__
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    elif module == "builtins":
        return name if name in _ACTING_BUILTINS else ""
    elif _is_traced(module):  # an extension's
        return f"{module}.{name}"
    package = _package(module).lstrip("_")
    return f"{package}.{name}" if package in _ACTING else ""


def _acting_function(frame: FrameType) -> str:
    package, name = _package(frame.f_globals.get("__name__")), frame.f_code.co_name
    if package == "trainprobe" and name == "__call__":  # it stands in for a clock or for open()
        original = getattr(frame.f_locals.get("self"), "__wrapped__", None)
        return _acting_builtin(original) if hasattr(original, "__self__") else ""
    return f"{package}.{name}" if package in _ACTING else ""


def _is_excused(name: str) -> bool:
    """The program may have told Dynamo to put such calls off, or to drop them."""
    settings = ("reorderable_logging_functions", "ignore_logger_methods")
    excused = (each for setting in settings for each in getattr(torch._dynamo.config, setting, ()))
    return any(getattr(each, "__name__", "") == name.rpartition(".")[2] for each in excused)
