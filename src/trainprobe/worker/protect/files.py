"""Python's file functions, served from a shadow. Each has the name and signature of the one
that it replaces; pathlib, shutil, glob and tempfile are built on these."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any

from trainprobe.worker.protect.listing import Entry, Listing
from trainprobe.worker.protect.places import inside
from trainprobe.worker.protect.shadow import Node, Shadow, fail, real, real_open

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "access", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "chflags", "setxattr", "removexattr")
_LINK_CHANGERS = ("lchmod", "lchown", "lchflags")
_OTHERS = "open lstat readlink listdir scandir mkdir mkfifo unlink rmdir rename link symlink chdir"

Descriptor = int | None


class Files:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def os_functions(self) -> dict[str, Callable[..., Any]]:
        """The replacements for this platform's `os`, by name."""
        found = {name: getattr(self, name) for name in _OTHERS.split()}
        found |= {"remove": self.unlink, "replace": self.rename, "getcwd": self.getcwd}
        found["getcwdb"] = lambda: os.fsencode(self.getcwd())
        found |= {name: self._on_existing(name, writes=False) for name in _READERS}
        found |= {name: self._on_existing(name, writes=True) for name in _CHANGERS + _LINK_CHANGERS}
        return {name: function for name, function in found.items() if hasattr(os, name)}

    def find(self, path: Any, dir_fd: Descriptor = None, follow: bool = True) -> Node:
        name = _path_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not name:
            raise fail(errno.ENOENT, path)
        if dir_fd is not None:
            name = os.path.join(_path_of(dir_fd), name)
        return self._shadow.find(name, follow=follow)

    def _existing(self, path: Any, dir_fd: Descriptor = None, follow: bool = True) -> Node:
        node = self.find(path, dir_fd, follow)
        if not (node.mode or node.direct):
            raise fail(errno.ENOENT, _plain(path))
        return node

    def _free(self, path: Any, dir_fd: Descriptor) -> str:
        node = self.find(_trimmed(path), dir_fd, follow=False)
        if node.mode:
            raise fail(errno.EEXIST, _plain(path))
        return self._shadow.creatable(node)

    def _on_existing(self, name: str, writes: bool) -> Callable[..., Any]:
        def function(path: Any, *args: Any, dir_fd: Descriptor = None, **options: Any) -> Any:
            if isinstance(path, int):
                return getattr(real, name)(path, *args, **options)
            follow = options.get("follow_symlinks", name not in _LINK_CHANGERS)
            try:
                node = self._existing(path, dir_fd, follow)
            except OSError:
                if name == "access":
                    return False
                raise
            if name == "access" and node.mode and not node.direct and args[:1] == (os.W_OK,):
                return True  # A folder that the overlay made read-only can still be shadowed.
            place = self._shadow.writable(node) if writes else node.readable
            return getattr(real, name)(place, *args, **options)

        return function

    def builtin_open(self, file: Any, *args: Any, **options: Any) -> Any:
        # Through an opener, so that the file object keeps the name that the script gave.
        if not isinstance(file, int) and len(args) < 7 and options.get("opener") is None:
            options["opener"] = lambda path, flags: self.open(path, flags, 0o666)
        return real_open(file, *args, **options)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Descriptor = None) -> int:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = self.find(path, dir_fd, not (exclusive or flags & getattr(os, "O_NOFOLLOW", 0)))
        try:
            if exclusive and node.mode:
                raise fail(errno.EEXIST, path)
            place = node.readable
            if flags & WRITE_FLAGS and (node.mode or flags & os.O_CREAT):
                place = self._shadow.writable(node, contents=not flags & os.O_TRUNC)
            return int(real.open(place, flags, mode))
        except OSError as error:
            error.filename = _plain(path)
            raise

    def lstat(self, path: Any, *, dir_fd: Descriptor = None) -> Any:
        return real.lstat(self._existing(path, dir_fd, follow=False).readable)

    def readlink(self, path: Any, *, dir_fd: Descriptor = None) -> Any:
        return _like(path, real.readlink(self._existing(path, dir_fd, follow=False).readable))

    def listdir(self, path: Any = None) -> list[Any]:
        folder = self._existing("." if path is None else path)
        return [_like(path, name) for name in self._shadow.names(folder)]

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else _plain(path)
        folder = self._existing(path)
        if not folder.copy_mode and folder.is_at(path):
            return real.scandir(path)
        prefix = "" if isinstance(path, int) else os.fsdecode(path)
        entries = [
            Entry(
                _like(path, name),
                _like(path, os.path.join(prefix, name)),
                os.path.join(folder.path, name),
            )
            for name in self._shadow.names(folder)
        ]
        return Listing(iter(entries))

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: Descriptor = None) -> None:
        real.mkdir(self._free(path, dir_fd), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: Descriptor = None) -> None:
        real.mkfifo(self._free(path, dir_fd), mode)

    def symlink(self, src: Any, dst: Any, *args: Any, dir_fd: Descriptor = None, **kw: Any) -> None:
        real.symlink(src, self._free(dst, dir_fd), *args, **kw)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: Descriptor = None,
        dst_dir_fd: Descriptor = None,
        follow_symlinks: bool = True,
    ) -> None:
        # To the copy: a link to the original would let writes through.
        source = self._shadow.writable(self._existing(src, src_dir_fd, follow_symlinks))
        real.link(source, self._free(dst, dst_dir_fd))

    def unlink(self, path: Any, *, dir_fd: Descriptor = None) -> None:
        node = self._existing(path, dir_fd, follow=False)
        if node.direct:
            real.unlink(node.path)
        elif node.is_folder:
            raise fail(errno.EISDIR, _plain(path))
        else:
            self._shadow.delete(node)

    def rmdir(self, path: Any, *, dir_fd: Descriptor = None) -> None:
        node = self._existing(_trimmed(path), dir_fd, follow=False)
        if node.direct:
            real.rmdir(node.path)
        elif not node.is_folder:
            raise fail(errno.ENOTDIR, _plain(path))
        elif self._shadow.names(node):
            raise fail(errno.ENOTEMPTY, _plain(path))
        else:
            self._shadow.delete(node)

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: Descriptor = None, dst_dir_fd: Descriptor = None
    ) -> None:
        source = self._existing(_trimmed(src), src_dir_fd, follow=False)
        target = self.find(_trimmed(dst), dst_dir_fd, follow=False)
        if source.direct and (target.direct or not source.mode):
            real.replace(source.path, target.path)
        elif source.path != target.path:
            self._check_replaceable(source, target, _plain(dst))
            self._shadow.move(source, target)

    def _check_replaceable(self, source: Node, target: Node, name: Any) -> None:
        if inside(target.path, [source.path]):
            raise fail(errno.EINVAL, name)
        if target.mode and source.is_folder != target.is_folder:
            raise fail(errno.EISDIR if target.is_folder else errno.ENOTDIR, name)
        if target.is_folder and self._shadow.names(target):
            raise fail(errno.ENOTEMPTY, name)

    def chdir(self, path: Any) -> None:
        real.chdir(self._existing(path).readable)

    def getcwd(self) -> str:
        return self._shadow.seen_as(real.getcwd())


def _plain(path: Any) -> Any:
    return path if isinstance(path, int) else os.fspath(path)


def _trimmed(path: Any) -> str:
    name = os.fsdecode(path)
    return name.rstrip(os.sep) or name


def _like(path: Any, text: str) -> Any:
    """`os` answers in bytes when it is asked in bytes."""
    return os.fsencode(text) if path is not None and isinstance(_plain(path), bytes) else text


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return str(real.readlink(f"/proc/self/fd/{descriptor}"))
