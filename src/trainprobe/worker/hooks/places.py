"""Where the program is: the line of its own code, and the module being called."""

import os
import sys
import threading
import traceback
import weakref
from types import CodeType
from typing import Any

from torch import nn

from trainprobe.records.activity import Site
from trainprobe.worker.launch.frames import is_own_file, is_user_file


class _Calls(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


class Places:
    def __init__(self) -> None:
        self.calls = _Calls()
        self.stacks = False
        self._stacks: dict[tuple[tuple[CodeType, int], ...], Site] = {}
        self._folder = os.getcwd() + os.sep
        self._files: dict[CodeType, str] = {}  # empty for code that is not the user's
        self._sites: dict[tuple[CodeType, int], Site] = {}
        self._names: dict[int, str] = {}

    def here(self) -> tuple[Site | None, str]:
        names = self.calls.names
        return self._stacked() if self.stacks else self.site(), names[-1] if names else ""

    def site(self) -> Site | None:
        """Asked for every allocation, so each answer is kept."""
        frame: Any = sys._getframe(1)
        files = self._files
        while frame is not None:
            code = frame.f_code
            file = files.get(code)
            if file is None:
                name = code.co_filename
                file = files[code] = name.removeprefix(self._folder) if is_user_file(name) else ""
            if file:
                key = (code, frame.f_lasti)
                if key not in self._sites:
                    self._sites[key] = Site(file, frame.f_lineno or 0, code.co_name)
                return self._sites[key]
            frame = frame.f_back
        return None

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
