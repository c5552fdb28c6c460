"""Routes the `for` loops of the user's own code through `loops.paced`, and notes its branches."""

import ast
import copy
import re
from typing import Any

_NAME = "__trainprobe_loop__"
_BRANCH = "__trainprobe_branch__"
_COUNTER = re.compile(r"step|iter|epoch", re.IGNORECASE)
_REPORTING = re.compile(
    r"print|info|debug|warning|log|write|flush|add_scalars?|set_postfix|set_description|"
    r"item|format|time|len|float|int|str|round|sum|mean|append|\w+Error"
)
_COMPILED = re.compile(r"jit|script|vectorize|kernel|compile")
_PURE = (
    ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.List, ast.Compare,
    ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.cmpop, ast.Load,
)  # fmt: skip


def pace_loops(tree: ast.Module, filename: str) -> ast.Module:
    if any("numba" in ast.dump(node) for node in ast.walk(tree) if _is_import(node)):
        return tree  # it compiles bytecode, and would not understand ours
    loops, branches = _Rewriter(), _Branches()
    tree = branches.visit(loops.visit(tree))
    if loops.changed or branches.changed:
        names = [ast.alias("paced", _NAME), ast.alias("branch", _BRANCH)]
        helper = ast.ImportFrom("trainprobe.worker.pace.loops", names, 0)
        tree.body.insert(_after_preamble(tree), helper)
    return tree


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _after_preamble(tree: ast.Module) -> int:
    futures = [
        position + 1
        for position, node in enumerate(tree.body)
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    ]
    return max(futures, default=int(ast.get_docstring(tree) is not None))


class _Rewriter(ast.NodeTransformer):
    changed = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return node if _is_compiled(node) else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        if any(isinstance(inner, ast.Call) for part in node.body for inner in ast.walk(part)):
            call = ast.Call(ast.Name(_NAME, ast.Load()), [node.iter, *_conditions(node)], [])
            node.iter = ast.copy_location(call, node.iter)
            self.changed = True
        return node


class _Branches(ast.NodeTransformer):
    """Runs after `_Rewriter`, which needs the tests as they were written."""

    changed = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return node if node.name == "forward" or _is_compiled(node) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        if _waits_for_counter(node.test) and _does_work(node.body):
            call = ast.Call(ast.Name(_BRANCH, ast.Load()), [node.test], [])
            node.test = ast.copy_location(call, node.test)
            self.changed = True
        return self.generic_visit(node)


def _is_compiled(function: ast.FunctionDef) -> bool:
    return any(_COMPILED.search(ast.unparse(decorator)) for decorator in function.decorator_list)


def _waits_for_counter(test: ast.expr) -> bool:
    """Such as `n % 500 == 0` or `global_step >= warmup`."""
    for node in ast.walk(test):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return True
        rises = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Gt | ast.GtE | ast.Eq)
        if isinstance(node, ast.Compare) and rises and _COUNTER.search(ast.unparse(node.left)):
            bound = node.comparators[0]
            if not isinstance(bound, ast.Constant):
                return True
            if type(bound.value) is int and bound.value > 1:
                return True
    return False


def _does_work(body: list[ast.stmt]) -> bool:
    calls = (node.func for part in body for node in ast.walk(part) if isinstance(node, ast.Call))
    return any(not _REPORTING.fullmatch(ast.unparse(call).rpartition(".")[2]) for call in calls)


def _conditions(loop: ast.For) -> list[ast.expr]:
    """The body's tests of the loop's counter, such as `step % 500 == 0`, as functions of it."""
    counter = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    if not isinstance(counter, ast.Name):
        return []
    tests = [node.test for node in ast.walk(loop) if isinstance(node, ast.If | ast.IfExp)]
    parameters = ast.arguments([], [ast.arg(counter.id)], None, [], [], None, [])
    return [
        ast.Lambda(parameters, copy.deepcopy(part))
        for test in tests
        for part in _parts(test)
        if all(isinstance(node, _PURE) for node in ast.walk(part))
        and any(isinstance(node, ast.Name) and node.id == counter.id for node in ast.walk(part))
    ]


def _parts(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp):
        return [part for value in test.values for part in _parts(value)]
    return [test]
