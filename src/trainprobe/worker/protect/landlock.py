"""Have the kernel refuse every write outside some folders. It needs no privileges."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

from trainprobe.worker.protect import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def activate(writable: Iterable[str]) -> bool:
    """Restrict this thread and all that it starts. False where the kernel cannot."""
    if sys.platform != "linux":
        return False
    try:
        version = linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
        rights = _WRITE | _REMOVE_AND_MAKE
        rights |= (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
        ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    except OSError:
        return False
    try:
        for path in filter(os.path.exists, writable):
            _allow(ruleset, path, rights if os.path.isdir(path) else rights & (_WRITE | _TRUNCATE))
        linux.call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    finally:
        os.close(ruleset)
    return True


def _allow(ruleset: int, path: str, rights: int) -> None:
    handle = os.open(path, os.O_PATH)
    try:
        rule = ctypes.create_string_buffer(struct.pack("=Qi", rights, handle))
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(handle)
