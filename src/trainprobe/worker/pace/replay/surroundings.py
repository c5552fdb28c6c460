"""The Python state that a piece of the user's code can see, apart from its arguments.

It is found from the names in the code's own functions, and read by path each time, so that
watching it keeps nothing alive.
"""

import enum
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from trainprobe.worker.launch.frames import is_user_file

PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device])

_DEPTH = 4
_ITEMS = 64
_PATHS = 400
_MISSING = object()

Read = Callable[[], Any]


def glance(value: Any, identify: bool = False, depth: int = 2) -> Any:
    """Something hashable that changes when the value does. `identify` tells tensors apart."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value) or value.is_nested:
            return kind
        contents = value.item() if value.is_cpu and value.numel() == 1 else None
        return value.shape, value.dtype, contents, identify and id(value)
    if isinstance(value, list | tuple | deque | dict | set):
        items = islice(value.values() if isinstance(value, dict) else value, _ITEMS * bool(depth))
        return len(value), *[glance(item, identify, depth - 1) for item in items]
    if isinstance(value, enum.Enum):
        return value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy number
        return value.item()
    return id(value.__func__ if kind is MethodType else value)


def is_users(thing: Any) -> bool:
    """Whether a function or a class is the program's own."""
    if isinstance(thing, type):
        return any(
            isinstance(each, FunctionType) and is_users(each) for each in vars(thing).values()
        )
    code = getattr(_unwrapped(thing), "__code__", None)
    return code is not None and is_user_file(code.co_filename)


class Surroundings:
    """`entries` are the bound methods and functions where the code begins.

    With `settings`, all that is plain in the owners counts, whoever reads it.
    """

    def __init__(
        self, owners: Iterable[Any], entries: Iterable[Any], settings: bool = False
    ) -> None:
        self.has_user_code = False
        self._reads: list[Read] = []
        self._names: set[str] = set()
        self._seen: set[object] = set()
        owners, entries = list(owners), list(entries)
        classes = {base for owner in owners for base in type(owner).__mro__ if is_users(base)}
        roots = [root for entry in entries for root in self._follow(entry, classes)]
        for owner in owners:
            if settings:
                self._reads.append(functools.partial(_plain_values, _weakly(owner)))
            self._add_attributes(_weakly(owner), _DEPTH, skip_plain=isinstance(owner, nn.Module))
        for read in roots:
            self._add(read, _DEPTH)
        self._seen = set()

    def __call__(self, identify: bool = False) -> tuple[Any, ...]:
        return tuple([glance(read(), identify) for read in self._reads])

    def _follow(self, entry: Any, classes: set[type]) -> Iterator[Read]:
        """The variables that a function reads, with those of the functions that it names."""
        if isinstance(entry, functools.partial):
            yield _attribute(_weakly(entry), "args")
            yield _attribute(_weakly(entry), "keywords")
            entry = entry.func
        if not isinstance(entry, FunctionType | MethodType | type) and callable(entry):
            entry = entry.__call__ if is_users(type(entry)) else None
        if isinstance(entry, MethodType) and not isinstance(entry.__self__, nn.Module):
            yield _weakly(entry.__self__)
            classes = classes | {type(entry.__self__)}
        function = _unwrapped(entry)
        if (
            not isinstance(function, FunctionType)
            or function in self._seen
            or not is_users(function)
        ):
            return
        self._seen.add(function)
        self.has_user_code = True
        names, held = set(_names(function.__code__)), weakref.ref(function)
        self._names |= names
        reads = [functools.partial(function.__globals__.get, name) for name in sorted(names)]
        reads += [functools.partial(_cell, held, i) for i in range(len(function.__closure__ or ()))]
        methods = [vars(kind)[name] for kind in classes for name in names & vars(kind).keys()]
        for read in reads:
            if isinstance(read(), FunctionType):
                methods.append(read())
            elif read() is not None or getattr(read, "args", ("",))[0] in function.__globals__:
                yield read
        for method in methods:
            yield from self._follow(getattr(method, "fget", method), classes)

    def _add(self, read: Read, depth: int) -> None:
        value = read()
        if isinstance(value, nn.Module | FunctionType | MethodType) or len(self._reads) > _PATHS:
            return
        is_container = isinstance(value, list | tuple | deque | dict | set | torch.Tensor)
        if type(value) in PLAIN or isinstance(value, enum.Enum) or not hasattr(value, "__dict__"):
            is_container = is_container or not callable(value)
        elif not is_container:
            self._add_attributes(read, depth - 1)
        if is_container and (type(value) in PLAIN or id(value) not in self._seen):
            self._seen.add(id(value))
            self._reads.append(read)

    def _add_attributes(self, read: Read, depth: int, skip_plain: bool = False) -> None:
        """A module's plain attributes are left to the hook that hears them being set."""
        owner = read()
        if depth < 0 or id(owner) in self._seen or not hasattr(owner, "__dict__"):
            return
        self._seen.add(id(owner))
        if isinstance(owner, ModuleType) and not is_user_file(vars(owner).get("__file__") or ""):
            return
        if skip_plain and not any(map(is_users, type(owner).__mro__)):
            self._add_settings(read)
            return
        for name in sorted(self._names):
            if name in vars(owner) and not name.startswith("__"):
                if not (skip_plain and type(vars(owner)[name]) in PLAIN):
                    self._add(_attribute(read, name), depth)
            elif _is_number(owner, name):
                self._reads.append(_attribute(read, name))

    def _add_settings(self, module: Read) -> None:
        """A library's module may keep its settings in an object, which its blocks share."""
        for name, value in vars(module()).items():
            is_object = hasattr(value, "__dict__") and not callable(value)
            is_torchs = type(value).__module__.startswith(("torch.", "collections", "trainprobe."))
            is_tensor = isinstance(value, torch.Tensor)
            if is_object and not (is_torchs or is_tensor) and id(value) not in self._seen:
                self._seen.add(id(value))
                self._reads.append(functools.partial(_plain_values, _attribute(module, name)))


def _is_number(owner: Any, name: str) -> bool:
    """Whether its class has a number or a property of that name, such as a step counter."""
    found = next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), _MISSING)
    if isinstance(found, property):
        try:
            found = getattr(owner, name)
        except Exception:  # the program's property is not ready to be read
            return False
    return type(found) in (bool, int, float)


def _plain_values(read: Read) -> int:
    values = getattr(read(), "__dict__", {}).values()
    return hash(tuple([value if type(value) in PLAIN else _brief(value) for value in values]))


def _brief(value: Any) -> Any:
    is_short = isinstance(value, list | tuple) and len(value) <= 4
    return glance(value, depth=1) if is_short or callable(value) else None


def _attribute(read: Read, name: str) -> Read:
    return lambda: getattr(read(), name, None)


def _weakly(owner: Any) -> Read:
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: None


def _cell(function: Callable[[], Any], position: int) -> Any:
    try:
        return function().__closure__[position].cell_contents
    except (AttributeError, ValueError):  # the function has gone, or the variable is not set
        return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _unwrapped(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
        function = getattr(function.__wrapped__, "__func__", function.__wrapped__)  # type: ignore[attr-defined]
    return function
