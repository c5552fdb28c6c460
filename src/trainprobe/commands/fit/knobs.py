"""Ways to change the batch size of a program that does not mark it."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainprobe.records.activity import Activity
from trainprobe.records.changes import Argument, Constant, Flag
from trainprobe.records.trial import Change, Trial
from trainprobe.worker.jobs.flags import job_flags
from trainprobe.worker.launch.sources import parse_target_source

_NAME = re.compile(
    r"(per_(device|gpu)_)?((train|training|micro|mini)_?)*(batch_?(size|sz)?|bsz?)"
    r"(_train|_per_(device|gpu))?"
)


@dataclass(frozen=True)
class Knob:
    trial: Trial
    size: int  # as it is now
    change: Callable[[Any], Change]  # to another size

    @property
    def wording(self) -> str:
        return str(self.change("{batch}"))

    def turn(self, size: int) -> Trial:
        return self.change(size).apply(self.trial)


@dataclass(frozen=True)
class LoaderSize(Change):
    old: int
    new: int

    def __str__(self) -> str:
        return f"Give batch_size={self.new} to each DataLoader that has {self.old}"

    def install(self, watcher: Any) -> None:
        from torch.utils.data import DataLoader

        build = DataLoader.__init__

        @functools.wraps(build)
        def __init__(
            loader: Any, dataset: Any, batch_size: Any = 1, *args: Any, **kwargs: Any
        ) -> None:
            build(
                loader, dataset, self.new if batch_size == self.old else batch_size, *args, **kwargs
            )

        DataLoader.__init__ = __init__  # type: ignore[method-assign, assignment]


def batch_knobs(trial: Trial, activity: Activity) -> Iterator[Knob]:
    """The likeliest first. A name only suggests a knob; a trial shows whether it works."""
    target = trial.target
    if flags := job_flags(target):
        yield Knob(trial, flags.batch_size, functools.partial(Flag, "--batch-size"))
        return
    trees = parse_target_source(target) or []
    given = list(_arguments(target.args))
    for index, key, size in reversed(given):
        yield Knob(trial, size, functools.partial(Argument, index, key))
    for flag, size in [] if given else _defaults(trees):
        yield Knob(trial, size, functools.partial(Flag, flag))
    for name, text in {**dict(_constants(trees)), **target.settings}.items():
        if _is_batch(name) and text.isdecimal():
            yield Knob(trial, int(text), functools.partial(Constant, name))
    loaders = [loop for loop in activity.loops if loop.batch_size]
    if old := next((x.batch_size for x in sorted(loaders, key=lambda x: not x.trains)), None):
        yield Knob(trial, old, functools.partial(LoaderSize, old))


def _is_batch(name: str) -> bool:
    word = name.lstrip("-+").rpartition(".")[2].lower().replace("-", "_")
    return name == "-b" or bool(_NAME.fullmatch(word))


def _arguments(args: tuple[str, ...]) -> Iterator[tuple[int, str, int]]:
    """Each word that holds a batch size: its index, what is typed before the number, the number."""
    for index, (before, word) in enumerate(zip(("", *args), args, strict=False)):
        key, equals, value = word.rpartition("=")
        if equals and value.isdecimal() and _is_batch(key):
            yield index, key + equals, int(value)
        elif word.isdecimal() and before.startswith("-") and _is_batch(before):
            yield index, f"{before} ", int(word)


def _defaults(trees: list[ast.Module]) -> Iterator[tuple[str, int]]:
    """Options that argparse is given, with their defaults."""
    for call in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", "") != "add_argument":
            continue
        words = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
        flags = [word for word in words if word.startswith("--") and _is_batch(word)]
        default = next((k.value for k in call.keywords if k.arg == "default"), None)
        if flags and isinstance(default, ast.Constant) and type(default.value) is int:
            yield flags[0], default.value


def _constants(trees: list[ast.Module]) -> Iterator[tuple[str, str]]:
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(name, ast.Name):
                yield name.id, repr(node.value.value)
