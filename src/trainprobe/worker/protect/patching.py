"""Replace functions so that code which already holds them notices as little as possible."""

import functools
import glob
import pathlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

# The interpreter's own copies, which we and the import system go on using.
_UNTOUCHED = ("posix", "nt", "_io")


class Replacement:
    """Stands in for a built-in function. Like one, it does not turn into a method on a class."""

    def __init__(self, original: Callable[..., Any], function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._function = original, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._original,)


def _same(original: Any) -> Any:
    """Unpickle a replacement as whatever stands for the original in this process."""
    public = {"posix": "os", "nt": "os", "_io": "io"}.get(original.__module__, original.__module__)
    return getattr(sys.modules.get(public), original.__name__, original)


def rebind(pairs: Iterable[tuple[Any, Any]], *, aliases: bool = False) -> None:
    """Point every module's name for an original (`from os import rename`) at its replacement.

    Finding `aliases` (`import open as _open`) touches every global, which is slow after a fork.
    """
    pairs = list(pairs)
    replacements = {id(original): replacement for original, replacement in pairs}
    wanted = {getattr(original, "__name__", "") for original, _ in pairs}
    for name, module in list(sys.modules.items()):
        if name in _UNTOUCHED or name.startswith(__package__):
            continue
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # Does not wake a lazy module.
            if aliases and replacements.keys().isdisjoint(map(id, names.values())):
                continue
            for key in list(names) if aliases else names.keys() & wanted:
                if id(names[key]) in replacements:
                    names[key] = replacements[id(names[key])]
    # Python 3.10's pathlib and 3.13's glob keep `os` functions as class attributes.
    owners = getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)
    for owner in filter(None, owners):
        for key in list(vars(owner)):
            if id(getattr(owner, key, None)) in replacements:
                setattr(owner, key, replacements[id(getattr(owner, key))])


def find(module: ModuleType, dotted: str) -> tuple[Any, str] | None:
    """The owner and last name of `Class.method` or `function`, if this version has it."""
    *parents, name = dotted.split(".")
    owner: Any = module
    for parent in parents:
        owner = getattr(owner, parent, None)
    return (owner, name) if owner is not None and hasattr(owner, name) else None
