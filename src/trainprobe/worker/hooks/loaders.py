"""Intercepts the iteration of DataLoader, and of every subclass that has its own `__iter__`.

There are two places. DataLoader's own iterator is where data is read. The outermost `__iter__` is
where the program gets it, and only that one may end early: a subclass may keep its parent's
iterator from one epoch to the next, or hand it to a thread.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

# Given the loader and a function that starts its own iterator, returns the one to use.
Wrap = Callable[[Any, Callable[[], Any]], Any]

_wrappers: set[Callable[..., Any]] = set()


def wrap_iterators(innermost: Wrap, outermost: Wrap) -> None:
    def __init_subclass__(kind: Any, **options: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**options)
        _wrap_class(kind, outermost)

    base: Any = DataLoader
    read = base.__iter__
    base.__iter__ = functools.wraps(read)(lambda self: innermost(self, lambda: read(self)))
    base.__init_subclass__ = classmethod(__init_subclass__)
    _wrap_class(base, outermost)


def _wrap_class(kind: Any, wrap: Wrap) -> None:
    iterate = kind.__iter__

    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Any:
        if type(loader).__iter__ is not __iter__:
            return iterate(loader)
        return wrap(loader, functools.partial(iterate, loader))

    if iterate not in _wrappers:  # an inherited one serves this class too
        _wrappers.add(__iter__)
        kind.__iter__ = __iter__
    for subclass in kind.__subclasses__():
        _wrap_class(subclass, wrap)
