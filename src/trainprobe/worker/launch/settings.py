"""--set NAME=VALUE: replacing a program's top-level constants in its syntax tree."""

import ast
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from trainprobe.errors import UsageError

Assignment = ast.Assign | ast.AnnAssign
_Node = TypeVar("_Node", bound=ast.AST)
_LISTED = 20


def check_settings(names: Iterable[str], trees: Iterable[ast.Module], program: str) -> None:
    """Raise UsageError unless the program assigns every one of the names at its top level."""
    nodes = [node for tree in trees for _, node in _assignments(tree.body)]
    known = list(dict.fromkeys(name for node in nodes for name in _names(node)))
    for name in names:
        if name in known:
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
    for block, node in list(_assignments(tree.body)):
        for name in _names(node):
            if name in settings and not _replace(node, name, settings[name]):
                # `a = b = 8` and `a, b = sizes()` must still run for the other name's sake.
                value = _value(settings[name], node.value, node)
                override = ast.Assign([ast.Name(name, ast.Store())], value)
                block.insert(block.index(node) + 1, _placed(override, node))
    return tree


def _assignments(block: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], Assignment]]:
    """Assignments outside functions, classes and loops, each with the block that holds it."""
    for node in block:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            yield block, node
        elif isinstance(node, ast.If | ast.With | ast.Try):
            for part in ("body", "orelse", "finalbody"):
                yield from _assignments(getattr(node, part, []))
            for handler in getattr(node, "handlers", []):
                yield from _assignments(handler.body)


def _targets(node: Assignment) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _names(node: Assignment) -> list[str]:
    """The names that it defines. `BATCH = BATCH * 2` only derives one, and is left to run."""
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    return [
        part.id
        for target in _targets(node)
        for part in ast.walk(target)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part.id not in read
    ]


def _replace(node: Assignment, name: str, text: str) -> bool:
    """Swap the name's own expression for the value, if it has one to itself."""
    target, *others = _targets(node)
    if others:
        return False
    if isinstance(target, ast.Name):
        node.value = _value(text, node.value, node)
        return True
    if isinstance(target, ast.Tuple | ast.List) and isinstance(node.value, ast.Tuple | ast.List):
        values = node.value.elts
        if any(isinstance(part, ast.Starred) for part in target.elts + values):
            return False
        for index, (part, old) in enumerate(zip(target.elts, values, strict=False)):
            if isinstance(part, ast.Name) and part.id == name:
                values[index] = _value(text, old, node)
                return True
    return False


def _value(text: str, old: ast.expr | None, place: ast.AST) -> ast.expr:
    """A Python literal if the text is one, or else a string. A string stays a string."""
    was = type(old.value) if isinstance(old, ast.Constant) else None
    if was is bool and text.lower() in ("true", "false"):
        text = text.capitalize()  # as a string, "false" would be true
    new: ast.expr
    try:
        new = ast.parse(text.strip(), mode="eval").body
        literal = ast.literal_eval(new)
        if was is str and not isinstance(literal, str):
            new = ast.Constant(text)
    except (SyntaxError, ValueError, TypeError):
        new = ast.Constant(text)
    return _placed(new, place)


def _placed(node: _Node, place: ast.AST) -> _Node:
    for part in ast.walk(node):
        ast.copy_location(part, place)
    return node
