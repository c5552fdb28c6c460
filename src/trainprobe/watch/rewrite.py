"""Routes the `for` loops of the user's own code through `loops.paced`."""

import ast
import copy
import re
from typing import Any

_NAME = "__trainprobe_loop__"
_COMPILED = re.compile(r"jit|script|vectorize|kernel|compile")
_PURE = (
    ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.List, ast.Compare,
    ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.cmpop, ast.Load,
)  # fmt: skip


def pace_loops(tree: ast.Module, filename: str) -> ast.Module:
    if any("numba" in ast.dump(node) for node in ast.walk(tree) if _is_import(node)):
        return tree  # it compiles bytecode, and would not understand ours
    rewriter = _Rewriter()
    tree = rewriter.visit(tree)
    if rewriter.changed:
        helper = ast.ImportFrom("trainprobe.watch.loops", [ast.alias("paced", _NAME)], 0)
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
        if any(_COMPILED.search(ast.unparse(decorator)) for decorator in node.decorator_list):
            return node
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        if any(isinstance(inner, ast.Call) for part in node.body for inner in ast.walk(part)):
            call = ast.Call(ast.Name(_NAME, ast.Load()), [node.iter, *_conditions(node)], [])
            node.iter = ast.copy_location(call, node.iter)
            self.changed = True
        return node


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
