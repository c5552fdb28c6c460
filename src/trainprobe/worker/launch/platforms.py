"""The modules that only Colab and Kaggle have, for a notebook that cannot do without them."""

import ast
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any


def provide(trees: Sequence[ast.Module]) -> None:
    """An import inside `try` is left to fail, since the program then has a way of its own."""
    needed = {name for tree in trees for name in _imported(tree)}
    if any(name.startswith("google.colab") for name in needed) and _is_missing("google.colab"):
        _colab()
    if "kaggle_secrets" in needed and _is_missing("kaggle_secrets"):
        _module("kaggle_secrets", UserSecretsClient=_Secrets)


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = getattr(node, "module", None)
        yield from (module or alias.name for alias in node.names)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.Try) and node.handlers):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child)


def _is_missing(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is None
    except ImportError:
        return True


def _module(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __path__=[])
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(importlib.import_module(parent), last, module)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _secret(name: str) -> str:
    return os.environ.get(name, "")


def _colab() -> None:
    if _is_missing("google"):
        _module("google")
    _module("google.colab")
    _module("google.colab.drive", mount=_nothing, flush_and_unmount=_nothing)
    _module("google.colab.userdata", get=_secret, SecretNotFoundError=KeyError)
    _module("google.colab.files", download=_nothing, view=_nothing, upload=lambda *args: {})
    _module("google.colab.auth", authenticate_user=_nothing)
    _module("google.colab.runtime", unassign=_nothing)
    _module("google.colab.patches", cv2_imshow=_nothing)
    _module("google.colab.output", clear=_nothing, enable_custom_widget_manager=_nothing)


class _Secrets:
    def get_secret(self, label: str) -> str:
        return _secret(label)
