"""Passes what the user's code adds to and compares through `counters`."""

import ast
import copy
from collections.abc import Callable, Collection
from typing import Any

from trainprobe.worker.pace import counters
from trainprobe.worker.pace.counters import DIVISOR, LEFT, RIGHT, Comparison, Counter

_SIGNS: dict[type, int] = {ast.Add: 1, ast.Sub: -1}
_ARITHMETIC: dict[type, str] = {ast.Mod: "mod", ast.FloorDiv: "floordiv", ast.Div: "truediv"}
_TESTS: dict[type, str] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.In: "contains", ast.NotIn: "contains",
}  # fmt: skip


class Counters(ast.NodeTransformer):
    def __init__(self, call: Callable[..., ast.expr], covered: Collection[ast.AST]) -> None:
        """`covered` are the tests that a loop can try on its own variable."""
        self.changed = False
        self._call, self._covered = call, covered

    def visit_comprehension(self, node: ast.AST) -> Any:
        return node  # it may run millions of times, and schedules nothing

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        node.value = self._added(node.target, node.op, node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        target, value = node.targets[0], node.value
        if isinstance(value, ast.BinOp) and ast.unparse(value.left) == ast.unparse(target):
            value.right = self._added(target, value.op, value.right)
        return node

    def visit_If(self, node: ast.If) -> Any:
        self._visit_remainders(node.test)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        for position, op in enumerate(node.ops):
            test = _TESTS.get(type(op))
            if test == "contains" or (test and node not in self._covered):
                pair = operands[position : position + 2]
                operands[position : position + 2] = self._noted(test, *pair)
        node.left, *node.comparators = operands
        return node

    def _visit_remainders(self, test: ast.expr) -> None:
        """As in `if not step % 100`."""
        if isinstance(test, ast.BoolOp | ast.UnaryOp):
            for part in test.values if isinstance(test, ast.BoolOp) else [test.operand]:
                if test not in self._covered:
                    self._visit_remainders(part)
        elif isinstance(test, ast.BinOp) and type(test.op) is ast.Mod and test not in self._covered:
            self._noted("ne", test, ast.Constant(0))

    def _added(self, target: ast.expr, op: ast.operator, amount: ast.expr) -> ast.expr:
        if type(op) not in _SIGNS or not _is_variable(target):
            return amount
        counters.counters.append(Counter(_SIGNS[type(op)]))
        before: Any = copy.deepcopy(target)
        before.ctx, self.changed = ast.Load(), True
        return self._call("added", amount, len(counters.counters) - 1, before, amount)

    def _noted(self, test: str, left: ast.expr, right: ast.expr) -> list[ast.expr]:
        """The operands. A division on the left is changed in place."""
        division = left if isinstance(left, ast.BinOp) and type(left.op) in _ARITHMETIC else None
        parts = {LEFT: left, RIGHT: right}
        if division is not None:
            parts = {LEFT: division.left, DIVISOR: division.right, RIGHT: right}
        constants = {n: part.value for n, part in parts.items() if isinstance(part, ast.Constant)}
        if len(constants) == len(parts) or {*map(type, constants.values())} - {int, float}:
            return [left, right]
        arithmetic = _ARITHMETIC[type(division.op)] if division else ""
        counters.comparisons.append(Comparison(test, arithmetic, constants))
        number, self.changed = len(counters.comparisons) - 1, True
        for slot in parts.keys() - constants.keys():
            parts[slot] = self._call("noted", parts[slot], number, slot, parts[slot])
        if division is not None:
            division.left, division.right = parts[LEFT], parts[DIVISOR]
        return [division or parts[LEFT], parts[RIGHT]]


def _is_variable(node: ast.expr) -> bool:
    """Whether reading it once more does nothing, as with `step`, `self.step` or `state["step"]`."""
    if isinstance(node, ast.Subscript):
        is_key = isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
        return is_key and _is_variable(node.value)
    return _is_variable(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name
