"""Whether some lines could not take device memory, nor lead to lines that do.

Early stopping and NaN guards seldom run in a simulation, and say nothing about its verdict.
"""

import ast
import builtins
from collections.abc import Sequence

_LEAVING = (ast.Pass, ast.Break, ast.Continue, ast.Raise, ast.Global, ast.Nonlocal, ast.Assert)
# Besides Python's own functions, these report, leave or free.
_METHODS = {"exit", "item", "save", "state_dict", "zero_grad", "empty_cache", "format", "close"}


class Harmless:
    def __init__(self, tree: ast.Module) -> None:
        self._parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self._reads: dict[str, list[ast.AST]] = {}
        for node in self._parents:
            if isinstance(getattr(node, "ctx", None), ast.Load) and (name := _name(node)):
                self._reads.setdefault(name, []).append(node)
        self._variables: dict[str, bool] = {}

    def holds_for(self, nodes: Sequence[ast.AST]) -> bool:
        return all(map(self._is_harmless, nodes))

    def _is_harmless(self, node: ast.AST) -> bool:
        if isinstance(node, _LEAVING):
            return True
        if isinstance(node, ast.If):
            return _only_reports(node.test) and self.holds_for([*node.body, *node.orelse])
        if isinstance(node, ast.Return):
            return node.value is None or isinstance(node.value, ast.Constant)
        if isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [part for t in targets for part in getattr(t, "elts", [t])]
            return _only_reports(node.value) and all(self._is_idle(_name(part)) for part in parts)
        if isinstance(node, ast.expr):  # an arm of `a if test else b`
            return _only_reports(node) and self._is_harmless(self._statement(node))
        return isinstance(node, ast.Expr) and _only_reports(node.value)

    def _is_idle(self, name: str | None) -> bool:
        """Whether the variable is only reported, or compared to decide what is harmless."""
        if name is None:
            return False
        if name not in self._variables:
            self._variables[name] = True  # until one of its uses says otherwise
            uses = {self._statement(read) for read in self._reads.get(name, ())}
            self._variables[name] = all(map(self._is_idle_use, uses))
        return self._variables[name]

    def _is_idle_use(self, statement: ast.AST) -> bool:
        if isinstance(statement, ast.If):  # whose arms are judged on their own, if they never run
            arms = statement.body, statement.orelse
            return all(self.holds_for(arm) for arm in arms) or not _compares_integers(
                statement.test
            )
        return self._is_harmless(statement)

    def _statement(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node


def _name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _compares_integers(test: ast.expr) -> bool:
    """As far as its text tells: a test of two variables with < or > is taken for one of scores."""
    is_order = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.Gt)
    return not is_order or any(
        isinstance(node, ast.Constant) and type(node.value) is int for node in ast.walk(test)
    )


def _only_reports(value: ast.AST) -> bool:
    return all(_is_report(node) for node in ast.walk(value) if isinstance(node, ast.Call))


def _is_report(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name):
        return hasattr(builtins, call.func.id) and call.func.id not in (
            "exec",
            "eval",
            "setattr",
            "next",
        )
    first = call.args[0] if call.args else None
    is_message = isinstance(first, ast.JoinedStr) or " " in str(getattr(first, "value", ""))
    return _name(call.func) in _METHODS or (
        is_message and isinstance(first, ast.JoinedStr | ast.Constant)
    )
