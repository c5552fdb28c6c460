"""Keeping --set in force in multiprocessing children, which import the script afresh."""

import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from trainprobe.worker.launch.imports import compile_source


def carry_settings(settings: Mapping[str, str]) -> None:
    """Send the settings along with the data that prepares each spawned child."""
    spawn: Any = multiprocessing.spawn
    original = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**original(name), "settings": _Carrier(settings)}


class _Carrier:
    """Takes effect by being unpickled, which happens before the child imports the script."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = dict(settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._settings,)


def _arrive(settings: dict[str, str]) -> None:
    def from_name(name: str) -> None:
        if name.rpartition(".")[2] == "__main__":  # multiprocessing never runs these again
            return
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin is not None:
            _import_main(spec.origin, spec, settings)

    spawn: Any = multiprocessing.spawn
    spawn._fixup_main_from_name = from_name
    spawn._fixup_main_from_path = lambda path: _import_main(path, None, settings)
    carry_settings(settings)


def _import_main(path: str, spec: ModuleSpec | None, settings: Mapping[str, str]) -> None:
    main = ModuleType("__mp_main__")
    main.__file__, main.__spec__, main.__package__ = path, spec, spec.parent if spec else ""
    multiprocessing.spawn.old_main_modules.append(sys.modules["__main__"])
    sys.modules["__mp_main__"] = main
    exec(compile_source(Path(path).read_bytes(), path, settings, None), vars(main))
    sys.modules["__main__"] = main
