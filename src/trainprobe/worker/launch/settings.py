"""--set NAME=VALUE: replacing a program's top-level constants in its syntax tree."""

import ast
import difflib
from collections.abc import Iterable, Mapping, Sequence

from trainprobe.errors import UsageError
from trainprobe.worker.launch import members
from trainprobe.worker.launch.constants import Assignment, assignments, literal, placed, targets

_LISTED = 20


def check_settings(names: Iterable[str], trees: Sequence[ast.Module], program: str) -> None:
    """Raise UsageError unless the program assigns every one of the names at its top level."""
    nodes = [node for tree in trees for _, node in assignments(tree.body)]
    known = list(dict.fromkeys(name for node in nodes for name in _names(node)))
    for name in names:
        if "." in name:
            members.check_member(name, trees, program)
        if "." in name or name in known:
            continue
        message = f"--set {name}: {program} has no top-level assignment to {name}."
        folded = {candidate.lower(): candidate for candidate in known}
        if near := difflib.get_close_matches(name.lower(), folded, n=1):
            message += f" Did you mean {folded[near[0]]}?"
        if not known:
            raise UsageError(f"{message} It has none at all: pass its own arguments after it.")
        listed = sorted(known, key=lambda candidate: not candidate.isupper())[:_LISTED]
        more = ", ..." if len(known) > _LISTED else ""
        raise UsageError(f"{message} It assigns: {', '.join(listed)}{more}.")


def apply_settings(tree: ast.Module, settings: Mapping[str, str]) -> ast.Module:
    """Change, in place, each top-level assignment to a name in `settings`."""
    for block, node in list(assignments(tree.body)):
        for name in _names(node):
            if name in settings and not _replace(node, name, settings[name]):
                # `a = b = 8` and `a, b = sizes()` must still run for the other name's sake.
                value = literal(settings[name], node.value, node)
                override = ast.Assign([ast.Name(name, ast.Store())], value)
                block.insert(block.index(node) + 1, placed(override, node))
    for name in (name for name in settings if "." in name):
        members.set_member(tree, name, settings[name])
    return tree


def for_each_cell(settings: Mapping[str, str], trees: Sequence[ast.Module]) -> list[dict[str, str]]:
    """A member that some cell spells out is set there, and not earlier where its owner is made."""
    spelled = [{name for name in settings if members.spells_out(tree, name)} for tree in trees]
    anywhere = {name for names in spelled for name in names if "." in name}
    return [{k: v for k, v in settings.items() if k in own or k not in anywhere} for own in spelled]


def _names(node: Assignment) -> list[str]:
    """The names that it defines. `BATCH = BATCH * 2` only derives one, and is left to run."""
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    return [
        part.id
        for target in targets(node)
        for part in ast.walk(target)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part.id not in read
    ]


def _replace(node: Assignment, name: str, text: str) -> bool:
    """Swap the name's own expression for the value, if it has one to itself."""
    target, *others = targets(node)
    if others:
        return False
    if isinstance(target, ast.Name):
        node.value = literal(text, node.value, node)
        return True
    if isinstance(target, ast.Tuple | ast.List) and isinstance(node.value, ast.Tuple | ast.List):
        values = node.value.elts
        if any(isinstance(part, ast.Starred) for part in target.elts + values):
            return False
        for index, (part, old) in enumerate(zip(target.elts, values, strict=False)):
            if isinstance(part, ast.Name) and part.id == name:
                values[index] = literal(text, old, node)
                return True
    return False
