"""How the user's own modules are imported."""

import ast
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

from trainprobe.when_imported import adjust_imports
from trainprobe.worker.launch.frames import is_user_file
from trainprobe.worker.launch.settings import apply_settings

Transform = Callable[[ast.Module, str], ast.Module]

# Python has loaded these before it looks in the project, so no file there can hide them.
_PRESENT = {"__main__", "abc", "codecs", "encodings", "io", "os", "site", "stat", "trainprobe"}


def compile_source(
    source: str | bytes,
    filename: str,
    settings: Mapping[str, str],
    transform: Transform | None,
    flags: int = 0,
) -> CodeType:
    tree = compile(source, filename, "exec", ast.PyCF_ONLY_AST | flags, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    if settings:
        tree = apply_settings(tree, settings)
    if transform is not None:
        tree = ast.fix_missing_locations(transform(tree, filename))
    return compile(tree, filename, "exec", flags, dont_inherit=True)


def set_project_folder(folder: str) -> None:
    """Put the folder first on sys.path, and let its files hide modules that we loaded early."""
    if getattr(sys.flags, "safe_path", False) or sys.flags.isolated:
        return
    sys.path.insert(0, folder)
    folder = folder or os.getcwd()
    try:
        names = {entry.removesuffix(".py") for entry in os.listdir(folder)}
    except OSError:
        return
    for name in (names & sys.modules.keys()) - _PRESENT - set(sys.builtin_module_names):
        spec = PathFinder.find_spec(name, [folder])
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        if spec is not None and spec.has_location and origin not in ("frozen", spec.origin):
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]


def transform_imports(transform: Transform) -> None:
    """Apply a transform to each of the user's modules as it is imported."""

    def adjust(name: str, path: object, spec: ModuleSpec | None) -> ModuleSpec | None:
        if spec and type(spec.loader) is SourceFileLoader and is_user_file(spec.origin or ""):
            spec.loader = _Loader(spec.name, spec.loader.path, transform)
        return spec

    adjust_imports(adjust)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, transform: Transform) -> None:
        super().__init__(name, path)
        self._transform = transform

    def get_code(self, fullname: str) -> CodeType:
        # Always from source: cached bytecode lacks the transform, and must never gain it.
        return compile_source(self.get_data(self.path), self.path, {}, self._transform)
