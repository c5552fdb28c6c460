"""The warnings that torch raises while the user's code is running, once each."""

import re
import sys
import warnings
from typing import Any

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.places import TORCH_FOLDER
from trainprobe.worker.launch.frames import is_own_file, is_user_file

_NATIVE = re.compile(r"\s*\(Triggered internally at .*", re.DOTALL)
_ABOUT_THIS_MACHINE = re.compile(r"no accelerator is found|suggested max number of worker")
_LONGEST = 400  # characters
_MOST = 20


class TorchWarnings:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._found: dict[str, str] = {}  # by the message without its numbers
        # Unlike showwarning, this is not replaced when a program sends its warnings to a log.
        hooks.replace(warnings, "_showwarnmsg", self._show)

    def sentences(self) -> list[str]:
        return list(self._found.values())[:_MOST]

    def _show(self, show: Any, warning: Any) -> None:
        text, site = str(warning.message), self._hooks.places.site()
        if (
            site is not None
            and not _ABOUT_THIS_MACHINE.search(text)
            and _is_torchs(bool(_NATIVE.search(text)))
        ):
            text = " ".join(_NATIVE.sub("", text).split())
            short = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
            self._found.setdefault(re.sub(r"\d+", "", text), f"torch warned at {site}: {short}")
        show(warning)


def _is_torchs(is_native: bool) -> bool:
    """What torch says while a library is being imported is not about the user's code."""
    frame: Any = sys._getframe()
    files = []
    while frame is not None and not is_user_file(name := frame.f_code.co_filename):
        files += [] if is_own_file(name) or name == warnings.__file__ else [name]
        frame = frame.f_back
    if any(name.startswith("<frozen importlib") for name in files):
        return False
    return is_native or (bool(files) and files[0].startswith(TORCH_FOLDER))
