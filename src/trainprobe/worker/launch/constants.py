"""Finding a program's top-level assignments, and writing the values that replace them."""

import ast
from collections.abc import Iterator
from typing import TypeVar

Assignment = ast.Assign | ast.AnnAssign
_Node = TypeVar("_Node", bound=ast.AST)


def statements(block: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """Statements outside functions, classes and loops, each with the block that holds it."""
    for node in block:
        if isinstance(node, ast.If | ast.With | ast.Try):
            for part in ("body", "orelse", "finalbody"):
                yield from statements(getattr(node, part, []))
            for handler in getattr(node, "handlers", []):
                yield from statements(handler.body)
        else:
            yield block, node


def assignments(block: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], Assignment]]:
    for holder, node in statements(block):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            yield holder, node


def targets(node: Assignment) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def literal(text: str, old: ast.expr | None, place: ast.AST) -> ast.expr:
    """A Python literal if the text is one, or else a string. A string stays a string."""
    was = type(old.value) if isinstance(old, ast.Constant) else None
    if was is bool and text.lower() in ("true", "false"):
        text = text.capitalize()  # as a string, "false" would be true
    new: ast.expr
    try:
        new = ast.parse(text.strip(), mode="eval").body
        value = ast.literal_eval(new)
        if was is str and not isinstance(value, str):
            new = ast.Constant(text)
    except (SyntaxError, ValueError, TypeError):
        new = ast.Constant(text)
    return placed(new, place)


def placed(node: _Node, place: ast.AST) -> _Node:
    for part in ast.walk(node):
        ast.copy_location(part, place)
    return node
