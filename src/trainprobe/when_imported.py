"""The one import hook: patch a library when the script imports it, or change what is found."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]
Adjust = Callable[[str, Any, ModuleSpec | None], ModuleSpec | None]

_adjusters: list[Adjust] = []
_pending: dict[str, list[Patch]] = {}


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch(module)` once: now if `name` is imported, or else as soon as it has been."""
    module = sys.modules.get(name)
    if module is not None:
        patch(module)
        return
    _pending.setdefault(name, []).append(patch)
    _install()


def adjust_imports(adjust: Adjust) -> None:
    """Let `adjust(name, path, spec)` replace what the other finders found, which may be None."""
    _adjusters.append(adjust)
    _install()


def _install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _pending and not _adjusters:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        for adjust in _adjusters:
            spec = adjust(name, path, spec)
        if name in _pending and spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        # Taken first, because OpenCV imports a second module under its own name.
        patches = _pending.pop(name, [])
        try:
            self._loader.exec_module(module)
        except BaseException:
            _pending.setdefault(name, [])[:0] = patches
            raise
        for patch in patches:
            patch(sys.modules.get(name, module))  # Lazy packages replace themselves.


_FINDER = _Finder()
