"""Replace functions so that code which already holds them notices as little as possible."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

# The interpreter's own copies, which we and the import system go on using.
_UNTOUCHED = ("posix", "nt", "_io", "trainprobe.protect")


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


def rebind(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Point every module's name for an original (`from os import rename`) at its replacement."""
    replacements = {id(original): replacement for original, replacement in pairs}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name.startswith(_UNTOUCHED[3]):
            continue
        names = object.__getattribute__(module, "__dict__")  # Does not wake a lazy module.
        if name not in _UNTOUCHED and not replacements.keys().isdisjoint(map(id, names.values())):
            for key, value in list(names.items()):
                if id(value) in replacements:
                    names[key] = replacements[id(value)]


def find(module: ModuleType, dotted: str) -> tuple[Any, str] | None:
    """The owner and last name of `Class.method` or `function`, if this version has it."""
    *parents, name = dotted.split(".")
    owner: Any = module
    for parent in parents:
        owner = getattr(owner, parent, None)
    return (owner, name) if owner is not None and hasattr(owner, name) else None
