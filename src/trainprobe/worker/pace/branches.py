"""Which lines under the user's tests never ran, and whether a guessed number decided that."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from trainprobe.records.loops import Branch
from trainprobe.records.site import Site


class Arm(NamedTuple):
    first: int
    last: int
    is_harmless: bool
    is_at_a_limit: bool  # its test compares amounts, such as a counter and the run's length
    breaks: bool


@dataclass(slots=True)
class _Test:
    file: str
    arms: list[Arm | None]  # for False and for True
    outcomes: list[int] = field(default_factory=lambda: [0, 0])
    numbers: dict[int, float] = field(default_factory=dict)  # the last at each column
    is_computed: bool = False


_tests: dict[int, _Test] = {}


def register(filename: str, arms: list[Arm | None]) -> int:
    _tests[len(_tests)] = _Test(filename.removeprefix(os.getcwd() + os.sep), arms)
    return len(_tests) - 1


def tested(number: int, value: Any) -> Any:
    if is_dynamo_compiling() or (test := _tests.get(number)) is None:
        return value
    outcome = bool(value)
    test.outcomes[outcome] += 1
    return outcome


def compared(number: int, column: int, value: Any) -> Any:
    """A setting is the same float each time. A loss or a score is a new one, even if equal."""
    if not is_dynamo_compiling() and type(value) is not int and (test := _tests.get(number)):
        if isinstance(value, torch.Tensor):
            test.is_computed |= value.is_floating_point() or not value.is_cpu
        elif isinstance(value, float) or getattr(getattr(value, "dtype", 0), "kind", 0) == "f":
            test.is_computed |= test.numbers.get(column, value) is not value
            test.numbers[column] = value
    return value


def begin() -> None:
    """The program has reached its model."""
    for test in _tests.values():
        test.outcomes, test.is_computed = [0, 0], False


def compares_scores() -> bool:
    """Whether any test has gone by a number that the run computed."""
    return any(test.is_computed for test in _tests.values())


def may_turn(times: float, around: Site | None) -> bool:
    """Whether a counter has yet to reach a limit that ends a loop, or that keeps a line running."""
    for test in _tests.values():
        if 0 in test.outcomes and max(test.outcomes) >= times and not test.is_computed:
            unrun, run = (test.arms[test.outcomes.index(n)] for n in (0, max(test.outcomes)))
            if unrun and unrun.is_at_a_limit and unrun.breaks:
                return True
            line = around.line if around and around.file == test.file else 0
            if run and run.is_at_a_limit and run.first <= line <= run.last:
                return True
    return False


def never_taken(is_guessing: bool) -> Iterator[Branch]:
    for test in _tests.values():
        is_one_way = 0 in test.outcomes and max(test.outcomes) > 1
        if is_one_way and (arm := test.arms[test.outcomes.index(0)]):
            is_guessed = is_guessing and test.is_computed
            site = Site(test.file, arm.first)
            yield Branch(site, arm.last, arm.is_harmless, is_guessed, arm.is_at_a_limit)
