"""Serves FlashAttention's packages, which cannot even be installed without CUDA.

A program that only looks for one, and has another way, gets what this environment has.
"""

import ast
import functools
import importlib
import importlib.metadata
import inspect
import linecache
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.flash_functions import Padding, Three, Two
from trainprobe.when_imported import adjust_imports, when_imported

_MODULES = {
    "flash_attn": Two,
    "flash_attn.flash_attn_interface": Two,
    "flash_attn.bert_padding": Padding,
    "flash_attn_interface": Three,
}
_DISTRIBUTIONS = {
    "flash_attn": ("flash-attn", "2.8.3"),
    "flash_attn_interface": ("flash-attn-3", "3.0.0"),
}
_IN_TRANSFORMERS = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
_UTILITIES = "transformers.modeling_flash_attention_utils"


def install() -> None:
    if card.kind == "cuda":
        adjust_imports(_serve)
        when_imported("transformers.modeling_utils", _supply_when_asked)


def module_of(name: str, functions: type) -> ModuleType:
    module = ModuleType(name)
    vars(module).update({key: getattr(functions, key) for key in vars(functions) if key[0] != "_"})
    return module


def _serve(name: str, path: Any, found: ModuleSpec | None) -> ModuleSpec | None:
    if name not in _MODULES:
        return found
    if name in _DISTRIBUTIONS and found is None and _is_optional():
        return None
    spec = ModuleSpec(name, _Loader(found is not None), is_package=name == "flash_attn")  # type: ignore[arg-type]
    if found is not None:  # the rest of an installed package is Python and Triton
        spec.submodule_search_locations = found.submodule_search_locations
    return spec


class _Loader:
    def __init__(self, is_installed: bool) -> None:
        self._is_installed = is_installed

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module_of(spec.name, _MODULES[spec.name])

    def exec_module(self, module: Any) -> None:
        if module.__name__ not in _DISTRIBUTIONS:
            return
        name, module.__version__ = _DISTRIBUTIONS[module.__name__]
        if not self._is_installed:
            card.assume(f"{name} is not installed here, and is taken to be where the GPU is.")
            sys.meta_path.append(_Metadata(module.__name__))


def _is_optional() -> bool:
    """Whether the import under way is a mere search, or stands in a `try` that goes on without."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("importlib", "_frozen_importlib", "trainprobe.when_imported")
    ):
        if frame.f_globals["__name__"] == "importlib.util":
            return True
        frame = frame.f_back
    if frame is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return False
    return any(
        node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        and any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try)
    )


class _Metadata(importlib.metadata.Distribution):
    """A served package's entry among the installed ones, and the finder that lists it."""

    def __init__(self, package: str) -> None:
        self._name, version = _DISTRIBUTIONS[package]
        self._files = {
            "METADATA": f"Name: {self._name}\nVersion: {version}\n",
            "top_level.txt": package,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path

    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator["_Metadata"]:
        if (context.name or self._name).replace("_", "-") == self._name:
            yield self


def _supply_when_asked(modeling: Any) -> None:
    """transformers searches first, but a model that names FlashAttention has no other way."""
    model = modeling.PreTrainedModel
    if check := getattr(model, "_check_and_adjust_attn_implementation", None):

        @functools.wraps(check)
        def checking(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
            _supply(str(attn_implementation).rpartition("|")[2])
            return check(self, attn_implementation, *args, **kwargs)

        model._check_and_adjust_attn_implementation = checking
    elif enable := getattr(model, "_check_and_enable_flash_attn_2", None):  # before 4.54

        def enabling(cls: type, *args: Any, **kwargs: Any) -> Any:
            _supply("flash_attention_2")
            for name in sys.modules.keys() & {_UTILITIES, cls.__module__}:
                _import_again(sys.modules[name])
            return enable.__func__(cls, *args, **kwargs)

        model._check_and_enable_flash_attn_2 = classmethod(enabling)


@functools.cache
def _supply(implementation: str) -> None:
    """Import the package, and make transformers forget that it did not find it."""
    if implementation not in _IN_TRANSFORMERS:
        return
    importlib.import_module(_IN_TRANSFORMERS[implementation])
    known = vars(sys.modules["transformers.utils.import_utils"])
    for name, function in known.items():
        if ("flash" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()
    if "_flash_attn_2_available" in known:  # up to 4.35
        known["_flash_attn_2_available"] = True
    if "PACKAGE_DISTRIBUTION_MAPPING" in known:
        known["PACKAGE_DISTRIBUTION_MAPPING"].update(importlib.metadata.packages_distributions())


def _import_again(module: ModuleType) -> None:
    """Older releases look for the package only once, in an `if` at the top of each module."""
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and "is_flash_attn" in ast.unparse(node.test):
            exec(compile(ast.Module([node], []), str(module.__file__), "exec"), vars(module))
