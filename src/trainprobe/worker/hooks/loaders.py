"""Intercepts the iteration of DataLoader, and of every subclass that has its own `__iter__`.

Only the outermost `__iter__` is intercepted. A subclass may keep its parent's iterator from one
epoch to the next, or hand it to a thread, and does not expect that one to end early.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from trainprobe.worker.observe import current

# Given the watcher, the loader and a function that starts its own iterator, returns ours.
Wrap = Callable[[Any, Any, Callable[[], Any]], Any]

_wrappers: set[Callable[..., Any]] = set()


def wrap_iterators(wrap: Wrap) -> None:
    def __init_subclass__(kind: Any, **options: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**options)
        _wrap_class(kind, wrap)

    _wrap_class(DataLoader, wrap)
    DataLoader.__init_subclass__ = classmethod(__init_subclass__)  # type: ignore[assignment]


def _wrap_class(kind: Any, wrap: Wrap) -> None:
    iterate = kind.__iter__

    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Any:
        watcher = current.watcher()
        if watcher is None or type(loader).__iter__ is not __iter__:
            return iterate(loader)
        start = functools.partial(iterate, loader)
        return wrap(watcher, loader, start if kind is DataLoader else lambda: _Unwatched(start))

    if iterate not in _wrappers:  # an inherited one serves this class too
        _wrappers.add(__iter__)
        kind.__iter__ = __iter__
    for subclass in kind.__subclasses__():
        _wrap_class(subclass, wrap)


class _Unwatched:
    """A subclass's iterator. The loops and loaders inside it are part of the one that we see."""

    def __init__(self, start: Callable[[], Any]) -> None:
        with current.unwatched():
            self._batches = start()

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_batches"], name)

    def __next__(self) -> Any:
        with current.unwatched():
            return next(self._batches)
