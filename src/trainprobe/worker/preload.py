"""Choosing the imports that a server can do once, on behalf of every trial.

They run before the user's files are protected and before a fork, so only known libraries
qualify, and only where importing them early cannot change how they behave.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from trainprobe.records.trial import Target
from trainprobe.worker.launch import sources
from trainprobe.worker.launch.frames import LIBRARIES

_ALLOWED = LIBRARIES | {
    "datasets",
    "einops",
    "gymnasium",
    "numpy",
    "pandas",
    "PIL",
    "scipy",
    "sklearn",
}
_JOB_IMPORTS = {
    "torchvision": "import torchvision",
    "timm": "import timm",
    "hf": "from transformers import AutoConfig, AutoModel, PreTrainedModel",
}
_CHANGING_CALLS = {"putenv", "unsetenv", "chdir", "addsitedir", "load_dotenv", "setup_root"}
_READING_METHODS = {"get", "copy", "keys", "items", "values", "index", "count"}
_PLACE = re.compile(r"(HOME|DIR|CACHE|PATH|FILE)\w*=|[/\\]")  # where an import might write
_MAX_FILES = 200


@dataclass
class Preloads:
    statements: list[str] = field(default_factory=list)
    exact: bool = False  # any further import might change the program's behaviour


def plan_imports(target: Target) -> Preloads:
    """Read the target, and the project modules that it imports, without running them."""
    scan = _Scan(sources.project_folder(target))
    if target.kind == "job":
        for statement in ("import torch", _JOB_IMPORTS.get(sources.job_library(target) or "", "")):
            scan.block(ast.parse(statement).body, scan.root)
    if target.kind == "module":
        scan.module(scan.root, target.name)
    file = sources.main_file(target)
    for tree in sources.parse_target_source(target) or []:
        scan.block(list(_as_main(tree.body)), os.path.dirname(file or ""))
        scan.deferred(tree.body)
    statements = list(dict.fromkeys(scan.statements))
    if scan.uses_torch:
        statements.append("import torch._dynamo")  # every optimizer imports it
    return Preloads(statements, exact=scan.stopped or bool(scan.variables))


def _as_main(body: list[ast.stmt], is_guarded: bool = False) -> Iterator[ast.stmt]:
    """With what `__name__ == "__main__"` guards, and the imports that begin its branches."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _as_main(node.body, True)
            continue
        if isinstance(node, ast.If) and is_guarded:
            yield from takewhile(lambda n: isinstance(n, ast.Import | ast.ImportFrom), node.body)
        yield node


def preload(statements: list[str]) -> None:
    for statement in statements:
        with contextlib.suppress(Exception):  # the program will meet the error on its own line
            exec(statement, {"variables": _variables})


@contextlib.contextmanager
def _variables(given: dict[str, str]) -> Iterator[None]:
    """The program will set them itself, and may first look whether they are set."""
    before = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(before)


class _Scan:
    """Follows statements in the order that they would run, up to a change of surroundings."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.statements: list[str] = []
        self.uses_torch = self.stopped = False
        self.variables: dict[str, str] = {}  # constants that it has put into the environment
        self._risky: set[str] = set()  # functions and classes that change the surroundings
        self._seen: set[str] = set()

    def block(self, body: list[ast.stmt], folder: str) -> None:
        for node in body:
            if self.stopped:
                return
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._absolute(alias.name, [], f"import {alias.name}")
            elif isinstance(node, ast.ImportFrom):
                self._from(node, folder)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                if self._changes_surroundings(node):
                    self._risky.add(node.name)
            elif found := sources.constant_variable(node, self.variables):
                self.variables |= found
                self.stopped = any(map(_PLACE.search, map("=".join, found.items())))
            elif self._changes_surroundings(node):
                self.stopped = True
            elif isinstance(node, ast.Try):
                self.block(node.body, folder)

    def deferred(self, body: list[ast.stmt]) -> None:
        """Scripts put slow imports inside their functions, so that `--help` is quick."""
        functions = [node for node in body if isinstance(node, ast.FunctionDef)]
        for node in (node for function in functions for node in function.body):
            if isinstance(node, ast.Import | ast.ImportFrom) and not self._risky:
                name = getattr(node, "module", None) or node.names[0].name
                if name.partition(".")[0] in LIBRARIES and not getattr(node, "level", 0):
                    self.block([node], self.root)

    def module(self, folder: str, name: str) -> None:
        """Follow the packages on the way to a project module, and then the module."""
        for part in name.split("."):
            folder = os.path.join(folder, part)
            for path in (os.path.join(folder, "__init__.py"), f"{folder}.py"):
                if path in self._seen or len(self._seen) > _MAX_FILES or not os.path.isfile(path):
                    continue
                self._seen.add(path)
                if tree := sources.parse_file(path):
                    self.block(tree.body, os.path.dirname(path))

    def _from(self, node: ast.ImportFrom, folder: str) -> None:
        names = [alias.name for alias in node.names if alias.name != "*"]
        self._risky |= {a.asname for a in node.names if a.asname and a.name in _CHANGING_CALLS}
        if node.level:
            base = os.path.normpath(os.path.join(folder, *[".."] * (node.level - 1)))
            self._project(base, node.module or "", names)
        elif names:
            statement = f"from {node.module} import {', '.join(names)}"
            self._absolute(node.module or "", names, statement)
        else:
            self._absolute(node.module or "", names, f"import {node.module}")

    def _absolute(self, module: str, names: list[str], statement: str) -> None:
        top = module.partition(".")[0]
        local = os.path.join(self.root, top)
        if top not in _ALLOWED:
            self._project(self.root, module, names)
        elif os.path.isfile(f"{local}.py") or os.path.isfile(os.path.join(local, "__init__.py")):
            self.stopped = True  # other libraries would import the wrong one too
        elif not self.stopped:
            setting = f"with variables({self.variables!r}): " if self.variables else ""
            self.statements.append(setting + statement)
            self.uses_torch |= top in LIBRARIES

    def _project(self, folder: str, module: str, names: list[str]) -> None:
        for name in (module, *(f"{module}.{name}" for name in names)):
            self.module(folder, name)

    def _changes_surroundings(self, statement: ast.stmt) -> bool:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                if name in _CHANGING_CALLS or name in self._risky:
                    return True
                if _is_state(getattr(node.func, "value", None)) and name not in _READING_METHODS:
                    return True
            elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and (
                _is_state(node) or _is_state(getattr(node, "value", None))
            ):
                return True
        return False


def _is_state(node: object) -> bool:
    """Whether the expression is os.environ, sys.path or sys.modules, under any usual name."""
    if isinstance(node, ast.Name):
        return node.id == "environ"
    if not isinstance(node, ast.Attribute):
        return False
    owner = getattr(node.value, "id", "")
    return node.attr == "environ" or (node.attr in ("path", "modules") and owner.endswith("sys"))
