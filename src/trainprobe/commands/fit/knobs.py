"""Ways to change the batch size of a program that does not mark it."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trainprobe.commands.options.placeholder import with_flag, with_size
from trainprobe.records.activity import Activity
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.jobs.flags import parse_flags
from trainprobe.worker.launch.sources import parse_target_source

_NAME = re.compile(
    r"(per_(device|gpu)_)?((train|training|micro|mini)_?)*(batch_?(size|sz)?|bsz?)"
    r"(_train|_per_(device|gpu))?"
)


@dataclass(frozen=True)
class Knob:
    size: int  # as it is now
    turn: Callable[[int], Trial]
    wording: str  # what to do, with {batch} for the new size


def batch_knobs(trial: Trial, activity: Activity) -> Iterator[Knob]:
    """The likeliest first. A name only suggests a knob; a trial shows whether it works."""
    target = trial.target

    def marked(size: int, new: Target, wording: str) -> Knob:
        return Knob(size, lambda n: replace(trial, target=with_size(new, n)), wording)

    if target.kind == "job":
        flags = parse_flags(target.args, target.name)
        yield marked(flags.batch_size, target, "Pass --batch-size {batch}")
        return
    trees = parse_target_source(target) or []
    given = list(_arguments(target.args))
    for index, prefix, size, spelling in reversed(given):
        args = (*target.args[:index], prefix + "{batch}", *target.args[index + 1 :])
        yield marked(size, replace(target, args=args), f"Pass {spelling}{{batch}}")
    for flag, size in [] if given else _defaults(trees):
        yield marked(size, with_flag(target, flag, "{batch}"), f"Pass {flag} {{batch}}")
    for name, text in {**dict(_constants(trees)), **target.settings}.items():
        if _is_batch(name) and text.isdecimal():
            new = replace(target, settings={**target.settings, name: "{batch}"})
            yield marked(int(text), new, f"Set {name} = {{batch}}")
    loaders = [loop for loop in activity.loops if loop.batch_size]
    if old := next((x.batch_size for x in sorted(loaders, key=lambda x: not x.trains)), None):
        yield Knob(
            old,
            lambda n: replace(trial, changes=(*trial.changes, f"loader {old} {n}")),
            f"Give batch_size={{batch}} to each DataLoader that has {old}",
        )


def _is_batch(name: str) -> bool:
    word = name.lstrip("-+").rpartition(".")[2].lower().replace("-", "_")
    return name == "-b" or bool(_NAME.fullmatch(word))


def _arguments(args: tuple[str, ...]) -> Iterator[tuple[int, str, int, str]]:
    """Each word that holds a batch size: its index, its text before the number, the number."""
    for index, (before, word) in enumerate(zip(("", *args), args, strict=False)):
        key, equals, value = word.rpartition("=")
        if equals and value.isdecimal() and _is_batch(key):
            yield index, key + equals, int(value), key + equals
        elif word.isdecimal() and before.startswith("-") and _is_batch(before):
            yield index, "", int(word), f"{before} "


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
