"""What a Triton kernel does with its arguments, read from its source."""

import ast
import functools
from collections import defaultdict
from typing import Any, NamedTuple

_Names = frozenset[str]


class Effects(NamedTuple):
    read: _Names  # parameters that may lead to a pointer that is loaded from
    written: _Names
    multiplies: bool  # it takes products of matrices


@functools.cache
def effects(kernel: Any) -> Effects:
    """Every branch counts, so a kernel may touch less than this says, and never more."""
    body = _Body(kernel)
    body.visit(ast.parse(kernel.src))
    return Effects(body.parameters(body.read), body.parameters(body.written), body.multiplies)


class _Body(ast.NodeVisitor):
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._made_from: dict[str, set[str]] = defaultdict(set)
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.multiplies = False

    def parameters(self, names: set[str]) -> _Names:
        found, pending = set(names), list(names)
        while pending:
            new = self._made_from[pending.pop()] - found
            found |= new
            pending += new
        return frozenset(found.intersection(self._kernel.arg_names))

    def _assigned(self, node: Any) -> None:
        for target in getattr(node, "targets", None) or [node.target]:
            for name in _names(target):
                self._made_from[name] |= _names(node.value) if node.value else set()
        self.generic_visit(node)

    visit_Assign = visit_AugAssign = visit_AnnAssign = _assigned

    def visit_Call(self, node: ast.Call) -> None:
        name, callee = _called(node), self._resolve(node.func)
        if hasattr(callee, "arg_names") and callee is not self._kernel:
            self._follow(node, callee)
        elif name in ("load", "store", "gather", "scatter") or name.startswith("atomic_"):
            first = node.args[:1] or [k.value for k in node.keywords if k.arg == "pointer"]
            owner = [node.func] if callee is None else []  # a descriptor's or a pointer's method
            names = set().union(*map(_names, owner or first))
            self.read |= set() if name in ("store", "scatter") else names
            self.written |= set() if name in ("load", "gather") else names
        self.multiplies |= name.startswith("dot")
        self.generic_visit(node)

    def _follow(self, node: ast.Call, callee: Any) -> None:
        inner = effects(callee)
        given = dict(zip(callee.arg_names, node.args, strict=False))
        for parameter, value in (given | {k.arg: k.value for k in node.keywords}).items():
            self.read |= _names(value) if parameter in inner.read else set()
            self.written |= _names(value) if parameter in inner.written else set()
        self.multiplies |= inner.multiplies

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._kernel.fn.__globals__.get(getattr(node, "id", ""))


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _names(node: ast.AST) -> set[str]:
    """The variables in an expression, but for those that only give it loaded values or a dtype."""
    if isinstance(node, ast.Name):
        return {node.id}
    is_load = isinstance(node, ast.Call) and _called(node) == "load"
    if is_load or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        return set()
    return set().union(*map(_names, ast.iter_child_nodes(node)))
