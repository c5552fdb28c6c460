"""Routes the loops of the user's own code through `loops`, and its tests through `branches`."""

import ast
import copy
from typing import Any

from trainprobe.worker.pace import branches
from trainprobe.worker.pace.harmless import Harmless
from trainprobe.worker.pace.rewrite_counters import Counters

_HELPERS = {
    "trainprobe.worker.pace.loops": ("paced", "forever"),
    "trainprobe.worker.pace.counters": ("added", "noted"),
    "trainprobe.worker.pace.branches": ("tested", "compared"),
}
_PURE = (
    ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.List, ast.Compare,
    ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.cmpop, ast.Load, ast.Call,
)  # fmt: skip
_PURE_CALLS = {"int", "len", "min", "max", "abs", "round"}
_EXITS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def pace_loops(tree: ast.Module, filename: str) -> ast.Module:
    if any("numba" in ast.dump(node) for node in ast.walk(tree) if _is_import(node)):
        return tree  # it compiles bytecode, and would not understand ours
    loops, tests = _Loops(), _Tests(filename, Harmless(tree))
    tests.find_arms(tree)
    counters = Counters(_call, loops.covered)
    tree = tests.visit(counters.visit(loops.visit(tree)))
    helpers = [
        ast.ImportFrom(module, [ast.alias(name, _alias(name)) for name in names], 0)
        for module, names in _HELPERS.items()
    ]
    start = _after_preamble(tree)
    tree.body[start:start] = helpers if loops.changed or counters.changed or tests.numbers else []
    return tree


def _alias(name: str) -> str:
    return f"__trainprobe_{name}__"


def _call(name: str, like: ast.AST, *args: ast.expr | int) -> ast.Call:
    given = [ast.Constant(arg) if isinstance(arg, int) else arg for arg in args]
    return ast.copy_location(ast.Call(ast.Name(_alias(name), ast.Load()), given, []), like)


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _after_preamble(tree: ast.Module) -> int:
    futures = [
        position + 1
        for position, node in enumerate(tree.body)
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    ]
    return max(futures, default=int(ast.get_docstring(tree) is not None))


class _Loops(ast.NodeTransformer):
    def __init__(self) -> None:
        self.changed = False
        self.covered: set[ast.AST] = set()  # tests that a loop is given as functions

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        """A loop in a class's own body would leave our variable among its attributes."""
        node.body = [self.visit(part) if isinstance(part, _SCOPES) else part for part in node.body]
        return node

    def visit_For(self, node: ast.For) -> Any:
        tests = _counter_tests(node)
        self.generic_visit(node)
        if self._is_paced(node.body):
            node.iter = _call("paced", node.iter, node.iter, *tests.values())
            self.covered.update(tests)
        return node

    def visit_While(self, node: ast.While) -> Any:
        self.generic_visit(node)
        if node.orelse or not self._is_paced(node.body):
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        target = ast.Name(_alias("lap"), ast.Store())
        body = [ast.copy_location(leave, node.test), *node.body]
        return ast.copy_location(ast.For(target, _call("forever", node.test), body, [], None), node)

    def _is_paced(self, body: list[ast.stmt]) -> bool:
        """A generator's loop is part of whichever loop takes its values."""
        nodes = [inner for part in body for inner in ast.walk(part)]
        is_paced = any(isinstance(node, ast.Call) for node in nodes)
        is_paced &= not any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Await) for n in nodes)
        self.changed |= is_paced
        return is_paced


class _Tests(ast.NodeTransformer):
    """Runs after `_Loops`, which needs the tests as they were written."""

    def __init__(self, filename: str, harmless: Harmless) -> None:
        self.numbers: dict[ast.AST, int] = {}
        self._filename, self._harmless = filename, harmless

    def find_arms(self, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.IfExp):
                self._register(node, [node.body], [node.orelse])
            for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
                block = block if isinstance(block, list) else []
                for position, part in enumerate(block):
                    if isinstance(part, ast.If):
                        rest = block[position + 1 :] if isinstance(part.body[-1], _EXITS) else []
                        self._register(part, part.body, part.orelse or rest)

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        if (number := self.numbers.get(node)) is not None:
            node.test = _call("tested", node.test, number, _watched(node.test, number))
        return node

    visit_IfExp = visit_If

    def _register(self, node: ast.If | ast.IfExp, taken: list[Any], other: list[Any]) -> None:
        kinds = {type(part) for part in ast.walk(node.test)}
        limit = ast.Mod not in kinds and bool(kinds & {ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq})
        arms = [
            branches.Arm(
                arm[0].lineno,
                arm[-1].end_lineno,
                self._harmless.holds_for(arm),
                limit,
                isinstance(arm[-1], ast.Break),
            )
            if arm
            else None
            for arm in (other, taken)
        ]
        self.numbers[node] = branches.register(self._filename, arms)


def _watched(test: ast.expr, number: int) -> ast.expr:
    """The test with each thing that it compares, or takes for true or false, passed to us."""
    if isinstance(test, ast.BoolOp):
        test.values = [_watched(value, number) for value in test.values]
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test.operand = _watched(test.operand, number)
    elif isinstance(test, ast.Compare):
        if all(isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in test.ops):
            test.left, *test.comparators = (
                _operand(e, number) for e in (test.left, *test.comparators)
            )
    else:
        return _operand(test, number)
    return test


def _operand(value: ast.expr, number: int) -> ast.expr:
    if isinstance(value, ast.Constant):
        return value
    return _call("compared", value, number, value.col_offset, value)


def _counter_tests(loop: ast.For) -> dict[ast.AST, ast.expr]:
    """The body's tests of the loop's counter, such as `step % 500 == 0`, as functions of it."""
    counter = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    if not isinstance(counter, ast.Name):
        return {}
    tests = [node.test for node in ast.walk(loop) if isinstance(node, ast.If | ast.IfExp)]
    parameters = ast.arguments([], [ast.arg(counter.id)], None, [], [], None, [])
    return {
        part: ast.Lambda(parameters, copy.deepcopy(part))
        for test in tests
        for part in _parts(test)
        if all(map(_is_pure, ast.walk(part)))
        and any(isinstance(node, ast.Name) and node.id == counter.id for node in ast.walk(part))
    }


def _is_pure(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in _PURE_CALLS
    return isinstance(node, _PURE)


def _parts(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp):
        return [part for value in test.values for part in _parts(value)]
    return [test]
