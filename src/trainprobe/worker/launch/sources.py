"""Finding and parsing a target's source without running any of it."""

import ast
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder

from trainprobe.records.trial import Target
from trainprobe.worker.jobs.flags import library_of
from trainprobe.worker.launch.notebook import read_cells


def job_library(target: Target) -> str | None:
    """The prefix of a ready-made job, such as "timm"."""
    return library_of(target.name) if target.kind == "job" else None


def main_file(target: Target) -> str | None:
    """The file that holds the target's own code, if there is one."""
    if target.kind == "module":
        spec = find_module(target.name, target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = find_module(f"{target.name}.__main__", target)
        return spec.origin if spec is not None and spec.has_location else None
    if target.kind == "job":
        path = target.name.rpartition(":")[0]
        return path if path and not job_library(target) and target.payload is None else None
    return None if target.kind == "command" else target.name


def project_folder(target: Target) -> str:
    """Where the target's own imports are looked for first."""
    file = None if target.kind == "module" else main_file(target)
    return os.path.dirname(os.path.realpath(file)) if file else os.getcwd()


def starting_folder(target: Target) -> str:
    """A notebook starts beside its file, as in Jupyter."""
    return project_folder(target) if target.kind == "notebook" else os.getcwd()


def find_module(name: str, target: Target) -> ModuleSpec | None:
    """What `python -m` would find, but without importing the packages on the way."""
    top, *rest = name.split(".")
    typed = filter(None, target.variables.get("PYTHONPATH", "").split(os.pathsep))
    spec = PathFinder.find_spec(top, [os.getcwd(), *map(os.path.abspath, typed)])
    if spec is None or spec.loader is None:  # any installed package beats a plain folder
        spec = _installed(top) or spec
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec


def parse_target_source(target: Target) -> list[ast.Module] | None:
    """The main program's trees, one per cell for a notebook. None if Python cannot parse it."""
    file = main_file(target)
    if file is None:
        return None
    if target.kind == "notebook":
        trees = [_parse(cell.source) for cell in read_cells(file)]
    else:
        trees = [parse_file(file)]
    return None if None in trees else [tree for tree in trees if tree is not None]


def early_variables(target: Target) -> dict[str, str]:
    """The constants that the program puts into os.environ before it imports torch."""
    found: dict[str, str] = {}
    for node in (node for tree in parse_target_source(target) or [] for node in tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom) and "torch" in ast.unparse(node):
            break
        found |= constant_variable(node, found)
    return found


def constant_variable(node: ast.stmt, earlier: dict[str, str]) -> dict[str, str]:
    """The one that the statement puts into os.environ, if that is all that it does."""
    match node:
        case ast.Assign(
            targets=[ast.Subscript(value=owner, slice=ast.Constant(value=str(name)))],
            value=ast.Constant(value=str(text)),
        ) if ast.unparse(owner).endswith("environ"):
            return {name: text}
        case ast.Expr(
            value=ast.Call(
                func=call, args=[ast.Constant(value=str(name)), ast.Constant(value=str(text))]
            )
        ) if ast.unparse(call).endswith("environ.setdefault"):
            return {name: earlier.get(name, os.environ.get(name, text))}
    return {}


def parse_file(path: str) -> ast.Module | None:
    try:
        with open(path, "rb") as file:
            return _parse(file.read())
    except OSError:
        return None


def _parse(source: str | bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the run itself will show them
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _installed(top: str) -> ModuleSpec | None:
    if top in sys.modules and getattr(sys.modules[top], "__spec__", None) is None:
        return None
    return importlib.util.find_spec(top)
