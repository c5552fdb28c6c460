"""Where the program is: the line of its own code, and the module being called."""

import os
import sys
import threading
import traceback
import weakref
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from trainprobe.records.site import Site
from trainprobe.worker.launch.frames import is_own_file, is_user_file

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARY = "<library>"


class _Calls(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


class Places:
    def __init__(self) -> None:
        self.calls = _Calls()
        self.stacks = False
        self._stacks: dict[tuple[tuple[CodeType, int], ...], Site] = {}
        self._folder = os.getcwd() + os.sep
        self._codes: list[object] = []  # kept, so that their ids stay theirs
        self._files: dict[str, str] = {}  # empty for torch's code and ours
        self._sites: dict[object, Site] = {}
        self._names: dict[int, str] = {}

    def here(self, frame: FrameType | None = None) -> tuple[Site | None, str]:
        """For an allocation. Under a trainer library, all are on one line of the user's."""
        names = self.calls.names
        site = self._stacked() if self.stacks else self.site(True, frame)
        return site, names[-1] if names else ""

    def site(self, within: bool = False, frame: Any = None) -> Site | None:
        """Giving a frame spares the walk up to it."""
        frame = frame or sys._getframe(1)
        files, library = self._files, None
        while frame is not None:
            name = frame.f_code.co_filename  # not the code itself, whose hash is slow
            if (file := files.get(name)) is None:
                file = files[name] = self._file(name)
            if file is _LIBRARY:
                library = library or (within and frame)
            elif file:
                inner = library and (id(library.f_code), library.f_lasti)
                key = id(frame.f_code), frame.f_lasti, inner
                return self._sites.get(key) or self._new_site(key, file, frame, library)
            frame = frame.f_back
        return None

    def _file(self, name: str) -> str:
        if is_user_file(name):
            return name.removeprefix(self._folder)
        return "" if is_own_file(name) or name.startswith(TORCH_FOLDER) else _LIBRARY

    def _new_site(self, key: object, file: str, frame: Any, library: Any) -> Site:
        self._codes += [frame.f_code, library and library.f_code]
        within = f"{library.f_code.co_filename}:{library.f_lineno}" if library else ""
        site = self._sites[key] = Site(file, frame.f_lineno or 0, frame.f_code.co_name, (), within)
        return site

    def site_of(self, error: BaseException) -> Site | None:
        """The user's line that was running when the error was raised."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if is_user_file(frame.filename):
                file = frame.filename.removeprefix(self._folder)
                return Site(file, frame.lineno or 0, frame.name)
        return None

    def name_of(self, module: nn.Module) -> str:
        """Its path in the model; one made on the fly goes by its caller's."""
        names = self.calls.names
        return self._names.get(id(module)) or (names[-1] if names else type(module).__name__)

    def learn(self, root: nn.Module) -> None:
        """Name a model's modules. Those that a larger model has named keep their names."""
        if id(root) in self._names:
            return
        model = root.module if isinstance(root, nn.parallel.DistributedDataParallel) else root
        parts = model.named_modules(prefix=type(model).__name__)
        found = {id(part): name.replace("._fsdp_wrapped_module", "") for name, part in parts}
        found.setdefault(id(root), type(root).__name__)
        self._names.update(found)
        weakref.finalize(root, self._forget, list(found))

    def _stacked(self) -> Site:
        key = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
        if key not in self._stacks:
            lines = (Site(code.co_filename, line, code.co_name) for code, line in key)
            stack = tuple(line for line in lines if not is_own_file(line.file))
            self._stacks[key] = (self.site() or Site("trainprobe", 0))._replace(stack=stack)
        return self._stacks[key]

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            self._names.pop(key, None)
