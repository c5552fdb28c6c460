"""Walks the lists, tuples and dictionaries of a call's arguments and results.

This runs for every call, where torch's pytree is several times slower, and in the supervisor.
"""

from collections.abc import Callable
from typing import Any


def each(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to every `kind` in it, in order."""
    if isinstance(value, kind):
        return change(value)
    container = type(value)
    if container is list or container is tuple:
        return container([each(kind, change, item) for item in value])
    if container is dict:
        return {name: each(kind, change, item) for name, item in value.items()}
    return value


def leaves(kind: Any, value: Any) -> list[Any]:
    found: list[Any] = []
    each(kind, found.append, value)
    return found
