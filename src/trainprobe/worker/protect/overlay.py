"""Give the process a private view of the file system, in which overlayfs takes every write.

The view is built aside, starting from a read-only copy of all mounts, and entered last. So what
cannot be overlaid is read-only, and a failure on the way leaves the process as it was.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainprobe.worker.protect import linux
from trainprobe.worker.protect.patching import Replacement, rebind
from trainprobe.worker.protect.places import SYSTEM, everyday_folders, inside

# Not searched for parts that can be overlaid when the whole cannot. Services' sockets, which
# /run holds, cannot be reached through an overlay.
_NOT_THE_USERS = ("/boot", "/efi", "/etc", "/run", "/snap", "/usr", "/var/lib")
_MOST_SIBLINGS = 64  # Each mount takes time, and a cluster's /home has thousands of folders.


@dataclass
class View:
    """What was mounted, and where."""

    covered: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # Writable before, read-only now.


def activate(scratch: str, writable: Sequence[str], mounts: Mapping[str, str]) -> View | None:
    """Enter the view, in which `writable` is real. None where the system does not allow it."""
    if sys.platform != "linux":
        return None
    try:
        builder = _Builder(scratch)
        builder.unshare()
        builder.build(writable)
        for point, source in mounts.items():
            builder.show(point, source)
        builder.enter()
    except OSError:
        return None
    return builder.view


def changes(scratch: str) -> Iterator[tuple[str, str]]:
    """Each path that was written or deleted through an overlay, and its copy."""
    for layer in Path(scratch, "overlay").glob("*/path"):
        lower, upper = os.fsdecode(layer.read_bytes()), str(layer.with_name("upper"))
        for folder, folders, files in os.walk(upper):
            seen_as = os.path.normpath(os.path.join(lower, os.path.relpath(folder, upper)))
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
            for name in files + links:
                yield os.path.join(seen_as, name), os.path.join(folder, name)
            if _replaces_original(folder) or not (folders or files or os.path.lexists(seen_as)):
                yield seen_as, folder


def _replaces_original(folder: str) -> bool:
    for prefix in ("user", "trusted"):
        with contextlib.suppress(OSError):
            if os.getxattr(folder, f"{prefix}.overlay.opaque") == b"y":
                return not os.listdir(folder)
    return False


class _Builder:
    def __init__(self, scratch: str) -> None:
        self.view = View()
        self._scratch = scratch
        self._private = tempfile.mkdtemp(prefix="mounts-", dir=scratch)
        self._root = os.path.join(self._private, "root")
        self._everyday = everyday_folders()
        self._mounts = linux.mounts()
        self._privileged = True
        self._ids = os.geteuid(), os.getegid()

    def unshare(self) -> None:
        try:
            linux.call("unshare", linux.NEW_MOUNTS)
        except OSError:
            self._privileged = False
            # A user namespace cannot be left, and AppArmor grants ones that cannot mount.
            if self._shared_with_others() or not _works_in_a_child(self._rehearse):
                raise
            self._become_owner()
        linux.mount("", "/", linux.RECURSIVE | linux.SLAVE)  # Nothing propagates outwards.

    def _shared_with_others(self) -> bool:
        """In a user namespace, overlayfs cannot copy what has another owner or group."""
        for path in [".", *os.listdir(".")[:1000]]:
            info = os.lstat(path)
            if (info.st_uid, info.st_gid) != self._ids and os.access(path, os.W_OK):
                return True
        return False

    def _become_owner(self) -> None:
        linux.call("unshare", linux.NEW_USERS | linux.NEW_MOUNTS)
        user, group = self._ids
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")

    def _rehearse(self) -> None:
        self._become_owner()
        linux.mount("", "/", linux.RECURSIVE | linux.SLAVE)
        lower, upper = (tempfile.mkdtemp(dir=self._private) for _ in range(2))
        self._mount_overlay(lower, upper, lower)
        linux.make_read_only(lower)

    def build(self, writable: Sequence[str]) -> None:
        os.mkdir(self._root)
        self._cover_mount("/")
        if not self.view.covered:
            raise OSError(errno.ENOTSUP, "the scratch folder cannot hold an overlay")
        for path in filter(os.path.exists, [*SYSTEM, *writable]):
            linux.mount(path, self._root + path, linux.BIND | linux.RECURSIVE)

    def show(self, point: str, source: str) -> None:
        """The source as the view has it, so that a change under either name shows under both."""
        try:
            os.makedirs(self._root + point, exist_ok=True)
        except OSError:
            parent = next(p for p in Path(point).parents if os.path.isdir(f"{self._root}{p}"))
            linux.make_room(self._root + str(parent), tempfile.mkdtemp(dir=self._scratch))
            os.makedirs(self._root + point)
        linux.mount(self._root + source, self._root + point, linux.BIND | linux.RECURSIVE)
        is_writable = os.access(self._root + point, os.W_OK)
        (self.view.covered if is_writable else self.view.gaps).append(point)

    def enter(self) -> None:
        working = os.getcwd()
        os.stat(self._root + working)
        os.chdir(self._root)
        try:
            linux.mount(".", "/", linux.MOVE)
            os.chroot(".")
        finally:
            os.chdir(working)

    def _cover_mount(self, path: str) -> None:
        linux.mount(path, self._root + path, linux.BIND | linux.RECURSIVE)
        linux.make_read_only(self._root + path)
        self._cover(path)

    def _cover(self, path: str) -> None:
        below = [point for point in self._mounts if point != path and inside(point, [path])]
        nearest = [p for p in below if not inside(os.path.dirname(p), below)]
        mount = self._mounts[max((p for p in self._mounts if inside(path, [p])), key=len)]
        if mount.kind == "autofs":  # What it mounts later arrives with no overlay.
            self._note_gap(path)
        elif mount.read_only or path == "/run" or not os.path.isdir(path):
            for point in self._reachable(nearest):
                if not inside(point, ["/run"]) or inside(point, ["/run/media"]):
                    self._cover(point)
        elif self._overlay(path):
            self.view.covered.append(path)
            for point in self._reachable(nearest + ["/run"] * (path == "/")):
                self._cover_mount(point)
        else:  # A user namespace refuses a folder that has mounts below it.
            if os.access(path, os.W_OK) or not below:
                self._note_gap(path)
            if below and not inside(path, _NOT_THE_USERS):
                for child in self._reachable(self._subfolders(path, below)):
                    self._cover(child)

    def _note_gap(self, path: str) -> None:
        if not inside(path, _NOT_THE_USERS) and (path in self._mounts or os.access(path, os.X_OK)):
            self.view.gaps.append(path)

    def _reachable(self, paths: list[str]) -> list[str]:
        return [p for p in sorted(set(paths)) if not inside(p, SYSTEM) and os.path.exists(p)]

    def _subfolders(self, path: str, mounts: list[str]) -> list[str]:
        found = []
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            found = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        if len(found) <= _MOST_SIBLINGS:
            return found
        self._note_gap(path)
        return [p for p in found if any(inside(needed, [p]) for needed in self._everyday + mounts)]

    def _overlay(self, path: str) -> bool:
        if not self._privileged and not os.access(path, os.X_OK):
            return False
        layer = Path(self._scratch, "overlay", hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
        try:
            if not layer.exists():
                self._make_layer(path, layer)
            self._mount_overlay(path, str(layer / "upper"), self._root + path)
        except OSError:
            return False
        return True

    def _make_layer(self, path: str, layer: Path) -> None:
        (layer / "upper").mkdir(parents=True)
        (layer / "path").write_bytes(os.fsencode(path))
        os.chmod(layer / "upper", stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        if not self._privileged:
            # Their parents may belong to root, in which case overlayfs could not copy them.
            for folder in [*self._everyday, "/var/tmp"]:
                if inside(folder, [path]) and os.path.isdir(folder):
                    (layer / "upper" / os.path.relpath(folder, path)).mkdir(0o755, True, True)

    def _mount_overlay(self, lower: str, upper: str, target: str) -> None:
        work = tempfile.mkdtemp(dir=self._private)
        with contextlib.ExitStack() as stack:
            # By descriptor, because the option string gives meaning to commas and colons.
            options = []
            for name, path in (("lowerdir", lower), ("upperdir", upper), ("workdir", work)):
                handle = os.open(path, os.O_PATH)
                stack.callback(os.close, handle)
                options.append(f"{name}=/proc/self/fd/{handle}")
            # Without `volatile`, leaving the namespace flushes the whole disk.
            options += ["volatile", "index=off"]
            options.append("redirect_dir=on" if self._privileged else "userxattr")
            try:
                linux.mount("overlay", target, 0, "overlay", ",".join(options))
            except PermissionError:  # The root of a rootless container.
                linux.mount("overlay", target, 0, "overlay", ",".join([*options[:-1], "userxattr"]))


def _works_in_a_child(attempt: Callable[[], None]) -> bool:
    """The fork also makes OpenBLAS stop its threads, with which no user namespace is granted."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def copy_where_rename_fails() -> None:
    """Overlays split one disk into several, and may refuse to rename an original folder."""
    rebind((rename, _with_fallback(rename)) for rename in (os.rename, os.replace))


def _with_fallback(original: Callable[..., None]) -> Replacement:
    def rename(src: Any, dst: Any, **folders: Any) -> None:
        try:
            original(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(fd is not None for fd in folders.values()):
                raise
            _move(src, dst)

    return Replacement(original, rename)


def _move(src: Any, dst: Any) -> None:
    if os.path.isdir(src) and not os.path.islink(src):
        if os.path.lexists(dst):
            os.rmdir(dst)
        shutil.copytree(src, dst, symlinks=True)
        shutil.rmtree(src)
    else:
        if os.path.lexists(dst):
            os.unlink(dst)
        shutil.copy2(src, dst, follow_symlinks=False)
        os.unlink(src)
