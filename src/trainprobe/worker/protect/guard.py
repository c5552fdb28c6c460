"""Keep a script's writes, renames and deletions away from the user's files."""

import contextlib
import hashlib
import os
import shutil
import site
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from trainprobe.errors import UsageError
from trainprobe.worker.protect import children, landlock, overlay, places, redirect, trackers
from trainprobe.worker.protect.mounts import Mounts
from trainprobe.worker.protect.shadow import Shadow

LAYERS = ("overlay", "redirect", "landlock")
_SHADOW = "files"
_POINTS = "mount-points"
_COMPILED = (".pyc", ".nbc", ".nbi")  # by Python, and by Numba
_SHORT, _LONGEST_TEMPORARY = "/tmp", 64


@dataclass
class PythonLayer:
    """The part of the protection that each Python process has to install for itself."""

    scratch: str
    startup: str
    writable: list[str]
    overlaid: list[str]
    gaps: list[str]
    redirects: bool
    kernel_refuses: bool
    mounts: Mounts  # those that the kernel could not make

    def install(self) -> None:
        shadow = None
        if self.redirects:
            direct = self.writable + self.overlaid
            shadow = Shadow(os.path.join(self.scratch, _SHADOW), direct, self.gaps)
            redirect.install(shadow)
            for point, source in self.mounts.items():
                os.makedirs(point, exist_ok=True)  # in the shadow, for its parent to list
                shadow.mount(point, source)
            if not self.kernel_refuses:
                redirect.refuse_stray_writes(shadow)
        if self.overlaid:
            overlay.copy_where_rename_fails()
        trackers.switch_off(self.scratch)
        children.pass_on(self.startup, shadow)


def layers() -> set[str]:
    """The layers that TRAINPROBE_PROTECTION allows: all, if it is not set."""
    chosen = set(os.environ.get("TRAINPROBE_PROTECTION", "").replace(",", " ").split())
    if unknown := chosen.difference(LAYERS):
        raise UsageError(
            f"TRAINPROBE_PROTECTION names {min(unknown)!r}. Choose from {', '.join(LAYERS)}."
        )
    return chosen or set(LAYERS)


def activate(scratch: Path, *, keep: Sequence[Path] = (), mounts: Mounts | None = None) -> str:
    """Protect this process and its children for good, and name the protection in force.

    `scratch` takes the changes, and shows them to later processes. It and `keep` stay writable.
    """
    allowed = layers()
    root = os.path.realpath(scratch)
    writable = [root, *map(os.path.realpath, keep), *places.download_caches()]
    mounts = mounts or {}
    Path(root, _POINTS).write_bytes(b"\0".join(map(os.fsencode, mounts)))
    temporary = _short_name(os.path.join(root, "tmp"))
    view = overlay.activate(root, writable, mounts) if "overlay" in allowed else None
    unmade = {} if view else mounts
    redirects = bool(unmade) or ("redirect" in allowed and (view is None or bool(view.gaps)))
    locked = not view and "landlock" in allowed and landlock.activate([*places.SYSTEM, *writable])
    if not (view or redirects or locked):
        raise UsageError("This system has none of the layers in TRAINPROBE_PROTECTION. Unset it.")
    if not view or not places.inside(os.path.realpath(tempfile.gettempdir()), view.covered):
        redirect.divert_temporary_files(temporary)
    startup = tempfile.mkdtemp(prefix="startup-", dir=root)
    overlaid, gaps = (view.covered, view.gaps) if view else ([], [])
    layer = PythonLayer(
        root, startup, writable, overlaid, gaps, redirects, bool(view or locked), unmade
    )
    children.write_startup(startup, asdict(layer))
    layer.install()
    return _describe(bool(view), redirects, locked)


def _short_name(folder: str) -> str:
    """Sockets are made in the temporary folder, and their paths hold only 104 bytes on a Mac."""
    os.makedirs(folder, exist_ok=True)
    if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY or not _can_link():
        return folder
    if not os.path.islink(link := _link_to(folder)):
        os.symlink(folder, link)
    return link


def _can_link() -> bool:
    return os.name == "posix" and os.access(_SHORT, os.W_OK)


def _link_to(folder: str) -> str:
    return f"{_SHORT}/trainprobe-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"


def _describe(overlaid: bool, redirects: bool, locked: bool) -> str:
    if overlaid:
        return "overlay file system" + " and Python redirect" * redirects
    if redirects:
        return "Python redirect" + (" and Landlock" if locked else " (other programs can write)")
    return "Landlock (writes are refused)"


def redirected(scratch: Path) -> list[str]:
    """The paths that the script wrote, renamed or deleted, as the user knows them."""
    points = []
    with contextlib.suppress(FileNotFoundError):
        points = os.fsdecode((scratch / _POINTS).read_bytes()).split("\0")
    paths = {path for path, _ in _changes(scratch) if not places.is_noise(path)}
    return sorted(p for p in paths if not any(places.inside(point, [p]) for point in points))


def written_bytes(scratch: Path) -> int:
    """What those files would take. A simulated checkpoint has its real length, mostly in holes."""
    total = 0
    for path, copy in _changes(scratch):
        with contextlib.suppress(OSError):
            info = os.lstat(copy)
            total += info.st_size * (stat.S_ISREG(info.st_mode) and not places.is_noise(path))
    return total


def remove(scratch: Path) -> None:
    """Delete the scratch folder, whatever permissions were left in it."""
    for folder, names, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    _keep_library_bytecode(scratch)
    with contextlib.suppress(OSError):
        os.unlink(_link_to(os.path.join(os.path.realpath(scratch), "tmp")))
    shutil.rmtree(scratch, onerror=_delete_read_only)


def _changes(scratch: Path) -> list[tuple[str, str]]:
    """Each changed path, with the place of its new contents."""
    root = os.path.realpath(scratch)
    return [*overlay.changes(root), *Shadow(os.path.join(root, _SHADOW)).changes()]


def _keep_library_bytecode(scratch: Path) -> None:
    """Some installers compile nothing. Compiling a library on every run would take many seconds."""
    libraries = [os.path.realpath(folder) for folder in site.getsitepackages()]
    changes = dict(_changes(scratch))
    for path, copy in sorted(changes.items()):  # Numba's code comes before its index
        cache, name = os.path.split(path)
        if not (name.endswith(_COMPILED) and os.path.basename(cache) == "__pycache__"):
            continue
        source = os.path.join(os.path.dirname(cache), name.partition(".")[0] + ".py")
        if places.inside(path, libraries) and source not in changes and os.path.isfile(copy):
            with contextlib.suppress(OSError):
                Path(cache).mkdir(exist_ok=True)
                os.replace(shutil.copyfile(copy, f"{path}.{os.getpid()}"), path)


def _delete_read_only(delete: object, path: str, _: object) -> None:
    """Windows does not delete a read-only file."""
    with contextlib.suppress(OSError):
        if not os.path.islink(path):
            os.chmod(path, stat.S_IRWXU)
        os.unlink(path)
