"""The one table of operators' rules. docs/operators.md shows how to add to it."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from trainprobe.errors import Bug
from trainprobe.gpu.operators.scratch import ScratchRule
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator

Arguments = dict[str, Any]  # of one call, by their names in the schema
Role = Literal["", "orders", "matches", "counts", "converts", "places", "fills"]


class Rules(NamedTuple):
    shape: Callable[[Arguments], Any] | None = None  # on meta tensors; NotImplemented defers
    scratch: ScratchRule | None = None
    values: Callable[[Arguments], Any] | None = None  # on CPU tensors, 16-bit ones widened
    time: Callable[[Operator, Setting], list[Kernel]] | None = None
    heavy: bool = False  # a layer or an optimizer's update, rather than glue between them
    opaque: Callable[[Operator], bool] | None = None  # too costly to compute, even if exact
    loss: bool = False  # as a single number from guesses, it is made up rather than computed
    totals: bool = False  # it adds elements up, so with a gradient its single number is a loss
    is_norm: bool = False  # taken of each gradient in turn, so even a modest one is not computed
    blends: bool = False  # in place and linear, so that from guesses alone it leaves a guess
    role: Role = ""  # what it does to a mask, for following guesses into sizes
    extreme: Callable[..., Any] | None = None  # its result at an end of its size; see sizes.py
    writes: tuple[str, ...] = ()  # arguments that it changes, though its schema does not say so
    waits: bool = False  # its result's shape depends on values, which the host waits for
    takes_cpu: bool = False  # any of its tensors may be on the CPU
    floats_shape: bool = True  # a float argument can change the output's shape
    guess_scale: float = 1.0  # the spread of the numbers that stand in for its result


_registered: dict[str, dict[str, Any]] = {}


def register(names: str, **rules: Any) -> None:
    """Give fields of `Rules` to operators: qualified names between spaces, with * for any text."""
    Rules(**rules)  # refuses an unknown field
    for name in names.split():
        if twice := _registered.setdefault(name, {}).keys() & rules:
            raise Bug(f"{name} already has a rule for {', '.join(sorted(twice))}")
        _registered[name] |= rules
    rules_for.cache_clear()


def aten(names: str) -> str:
    return " ".join(f"aten::{name}" for name in names.split())


@functools.cache
def rules_for(name: str) -> Rules:
    """Each field comes from the operator's own name, or else from the longest that matches."""
    matching = [key for key in _registered if "*" in key and fnmatchcase(name, key)]
    keys = [*sorted(matching, key=lambda key: len(key.replace("*", ""))), name]
    return Rules(**{k: rule for key in keys for k, rule in _registered.get(key, {}).items()})
