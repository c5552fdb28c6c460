"""The few Linux system calls that Python has no function for."""

import ctypes
import functools
import os
import re
from dataclasses import dataclass
from typing import Any

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
BIND, MOVE, RECURSIVE, SLAVE = 0x1000, 0x2000, 0x4000, 0x80000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _ATTR_RDONLY = 442, -100, 0x8000, 1


@dataclass(frozen=True)
class Mount:
    kind: str
    read_only: bool


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: Any) -> int:
    """Call the C library, raising `OSError` on failure."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc(), function)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")
    return result


def mount(source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
    paths = map(os.fsencode, (source, target, kind))
    call("mount", *paths, flags, os.fsencode(options) or None)


def make_read_only(path: str) -> None:
    """Make the mount at `path` and all below it read-only (Linux 5.12)."""
    attributes = (ctypes.c_uint64 * 4)(_ATTR_RDONLY)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), _AT_RECURSIVE, attributes, 32)


def make_room(folder: str, empty: str) -> None:
    """Cover a read-only folder with a writable one in which all its entries are mounted."""
    mount(empty, empty, BIND)
    for entry in os.scandir(folder):
        twin = os.path.join(empty, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry), twin)
            continue
        if entry.is_dir():
            os.mkdir(twin)
        else:
            os.close(os.open(twin, os.O_CREAT))
        mount(entry.path, twin, BIND | RECURSIVE)
    mount(empty, folder, MOVE)


def mounts() -> dict[str, Mount]:
    """This process's mount points; of stacked mounts, the top one."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as table:
        for fields in map(bytes.split, table):
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
            kind = fields[fields.index(b"-") + 1].decode()
            found[os.fsdecode(point)] = Mount(kind, fields[5].startswith(b"ro"))
    return found
