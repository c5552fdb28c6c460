"""A program meant for Linux gets forked loader workers, which need no `__main__` guard."""

import copy
import functools
import multiprocessing
from typing import Any

from torch.utils.data import DataLoader


def start_as_on_linux() -> list[str]:
    """Returns what was assumed. A start method that the program chooses itself still holds."""
    default: Any = multiprocessing.context._default_context
    if "fork" in multiprocessing.get_all_start_methods():
        default._default_context = multiprocessing.get_context("fork")
        multiprocessing.set_start_method(None, force=True)
        return []
    iterate = DataLoader.__iter__

    @functools.wraps(iterate)
    def without_workers(loader: Any) -> Any:
        twin = copy.copy(loader)
        vars(twin).update(num_workers=0, timeout=0, persistent_workers=False)
        return iterate(twin)

    DataLoader.__iter__ = without_workers  # type: ignore[method-assign]
    return ["This system cannot fork, so data loaders ran without their workers."]
