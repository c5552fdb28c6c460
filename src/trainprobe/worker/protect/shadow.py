"""A copy-on-write view of the file system, kept in a folder.

`/a/b` is shadowed by `ROOT/a/b`. A marker beside that, `ROOT/a/.deleted.b`, hides the original
and all below it. All state is on disk, so every process with the same root has the same view.
"""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trainprobe.worker.protect.places import SYSTEM

# The operating system's functions, as they were before any redirect.
real: Any = SimpleNamespace(**vars(os))
real_open = io.open

MARKER = ".deleted."
_MOST_LINKS = 40


def fail(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


def _mode(path: str) -> int:
    try:
        return int(real.lstat(path).st_mode)
    except OSError:
        return 0


@dataclass
class Node:
    """One path, with its links resolved."""

    path: str
    copy: str
    copy_mode: int  # 0 where there is no copy.
    original_mode: int  # 0 where there is no original, or it is hidden.
    direct: bool = False  # Not shadowed: reads and writes go to `path` itself.

    @property
    def mode(self) -> int:
        return self.copy_mode or self.original_mode

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def marker(self) -> str:
        folder, name = os.path.split(self.copy)
        return os.path.join(folder, MARKER + name)

    def is_at(self, path: Any) -> bool:
        """Whether the system would find the same at `path`, with no redirect."""
        try:
            found = real.stat(path)
        except OSError:
            return not self.mode
        return bool(self.mode) and os.path.samestat(found, real.stat(self.readable))

    @property
    def readable(self) -> str:
        """Where the contents are. A folder stays the original, so that its identity holds."""
        if self.direct or stat.S_ISDIR(self.original_mode):
            return self.path
        return self.path if self.original_mode and not self.copy_mode else self.copy


class Shadow:
    def __init__(self, root: str, direct: Sequence[str] = (), gaps: Sequence[str] = ()) -> None:
        """The `direct` folders are left alone, except for the `gaps` in them."""
        self.root = root
        self._is_direct = dict.fromkeys(gaps, False) | dict.fromkeys([*SYSTEM, *direct], True)
        self._mounts: dict[str, str] = {}

    def mount(self, point: str, source: str) -> None:
        """From now on, `point` leads to the folder `source`."""
        self._mounts[self.find(point).path] = source

    def seen_as(self, path: str) -> str:
        """The name by which the script knows `path`, which may be a copy."""
        if not path.startswith(self.root + os.sep):
            return path
        rest = path[len(self.root) :]
        if os.name == "nt":
            drive, _, rest = rest[1:].partition(os.sep)
            return drive.replace("%3A", ":").replace("%5C", os.sep) + os.sep + rest
        return rest

    def find(self, path: str, *, follow: bool = True) -> Node:
        """Walk `path` as the kernel would, through the merged view."""
        if os.name == "nt":
            path = os.path.abspath(path)
        elif not path.startswith(os.sep):
            path = real.getcwd() + os.sep + path
        trail, todo = self._start(self.seen_as(path))
        links = 0
        while todo:
            name = todo.pop()
            if trail[-1].path in SYSTEM and ".." not in (name, *todo):
                # Links such as /dev/stdout lead to no path.
                return Node(os.path.join(trail[-1].path, name, *todo[::-1]), "", 0, 0, True)
            if name == "..":
                if not trail[-1].is_folder:
                    raise fail(errno.ENOTDIR if trail[-1].mode else errno.ENOENT, path)
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                node = self.child(trail[-1], name)
                if stat.S_ISLNK(node.mode) and (follow or todo):
                    links += 1
                    if links > _MOST_LINKS:
                        raise fail(errno.ELOOP, path)
                    target = os.path.join(trail[-1].path, real.readlink(node.readable))
                    trail, more = self._start(self.seen_as(target.removeprefix("\\\\?\\")))
                    todo += more
                else:
                    trail.append(node)
        return trail[-1]

    def _start(self, path: str) -> tuple[list[Node], list[str]]:
        drive, rest = os.path.splitdrive(path)
        copy = self.root
        if drive:
            copy += os.sep + drive.replace(":", "%3A").replace(os.sep, "%5C")
        top = Node(drive + os.sep, copy, _mode(copy), stat.S_IFDIR)
        top.direct = self._is_direct.get(top.path, False)
        return [top], rest.split(os.sep)[::-1]

    def child(self, parent: Node, name: str) -> Node:
        path = parent.path.rstrip(os.sep) + os.sep + name
        if path in self._mounts:
            return self.find(self._mounts[path])
        node = Node(path, parent.copy + os.sep + name, 0, 0)
        node.direct = self._is_direct.get(path, parent.direct)
        shadowed = (parent.copy_mode or parent.direct) and not node.direct
        if shadowed:
            node.copy_mode = _mode(node.copy)
        hidden = not stat.S_ISDIR(parent.original_mode) or (shadowed and _mode(node.marker))
        if node.direct or not hidden:
            node.original_mode = _mode(path)
        return node

    def names(self, folder: Node) -> list[str]:
        names = real.listdir(folder.readable)
        if folder.direct or not folder.copy_mode:
            return list(names)
        copies = real.listdir(folder.copy)
        gone = {name.removeprefix(MARKER) for name in copies if name.startswith(MARKER)}
        merged = [name for name in names if name not in gone] + copies
        return [name for name in dict.fromkeys(merged) if not name.startswith(MARKER)]

    def creatable(self, node: Node) -> str:
        """Where to create `node` anew."""
        if node.direct:
            return node.path
        parent = self.find(os.path.dirname(node.path))
        if not parent.is_folder:
            raise fail(errno.ENOTDIR if parent.mode else errno.ENOENT, node.path)
        _make_folders(parent.copy)
        return node.copy

    def writable(self, node: Node, *, contents: bool = True) -> str:
        """Where to change `node`, copying the original there first."""
        is_ordinary = stat.S_IFMT(node.mode) in (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        if not is_ordinary:  # A pipe, socket or device holds nothing to lose.
            return node.readable
        target = self.creatable(node)
        if node.original_mode and not node.copy_mode and not node.direct:
            _copy_one(node, target, contents)
        return target

    def delete(self, node: Node) -> None:
        """Remove a file or a whole folder from the view."""
        if node.direct:
            _erase(node.path)
            return
        if node.original_mode:
            self.creatable(node)
            real_open(node.marker, "wb").close()
        _erase(node.copy)

    def move(self, source: Node, target: Node) -> None:
        """Rename `source` to `target`, which has been found free or replaceable."""
        place = self.creatable(target)
        if target.is_folder:
            self.delete(target)
        if source.original_mode and (source.is_folder or not source.copy_mode):
            if not target.is_folder:
                _erase(place)
            self._copy_tree(source, place)
        else:
            try:
                real.replace(source.copy, place)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self._copy_tree(source, place)
        self.delete(source)

    def _copy_tree(self, node: Node, target: str) -> None:
        _copy_one(node, target, contents=True)
        for name in self.names(node) if node.is_folder else ():
            self._copy_tree(self.child(node, name), os.path.join(target, name))

    def export(self, folder: Node) -> str:
        """A real folder with the merged contents, for native code that opens files within."""
        target = self.writable(folder)
        for name in [] if folder.direct else self.names(folder):
            node = self.child(folder, name)
            (self.export if node.is_folder else self.writable)(node)
        return target

    def changes(self) -> Iterator[tuple[str, str]]:
        """Each path that was written or deleted, and its copy."""
        # Not os.walk: in a worker that is redirected too, and would list the user's own files.
        pending = [self.root] if _mode(self.root) else []
        while pending:
            folder = pending.pop()
            seen_as, names = self.seen_as(folder + os.sep), _names_in(folder)
            for name in names:
                if stat.S_ISDIR(_mode(copy := os.path.join(folder, name))):
                    pending.append(copy)
                else:
                    yield os.path.join(seen_as, name.removeprefix(MARKER)), copy
            if not (names or _mode(seen_as)):
                yield os.path.normpath(seen_as), folder


def _names_in(folder: str) -> list[str]:
    try:
        return real.listdir(folder)
    except OSError:  # the program has removed it meanwhile, or closed it to itself
        return []


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            real.mkdir(path)


def _copy_one(node: Node, target: str, contents: bool) -> None:
    if node.is_folder:
        _make_folders(target)
    elif stat.S_ISLNK(node.mode):
        real.symlink(real.readlink(node.readable), target)
    elif stat.S_ISREG(node.mode):
        info = real.stat(node.readable)
        with real_open(target, "wb") as copy:
            if contents:
                with real_open(node.readable, "rb") as source:
                    while block := source.read(1 << 20):
                        copy.write(block)
        real.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))
        real.chmod(target, stat.S_IMODE(info.st_mode) | stat.S_IWUSR)


def _erase(path: str) -> None:
    mode = _mode(path)
    if stat.S_ISDIR(mode):
        for name in real.listdir(path):
            _erase(os.path.join(path, name))
        real.rmdir(path)
    elif mode:
        real.unlink(path)
