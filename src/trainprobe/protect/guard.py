"""Keep a script's writes, renames and deletions away from the user's files."""

import contextlib
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from trainprobe.protect import landlock, overlay, places


def activate(scratch: Path, *, keep: Sequence[Path] = ()) -> str:
    """Protect this process and its children for good, and name the protection in force."""
    root = os.path.realpath(scratch)
    writable = [root, *map(os.path.realpath, keep), *places.download_caches()]
    if overlay.activate(root, writable):
        return "overlay file system"
    return "Landlock" if landlock.activate([*places.SYSTEM, *writable]) else "none"


def redirected(scratch: Path) -> list[str]:
    """The paths that the script wrote, renamed or deleted, as the user knows them."""
    return sorted({path for path in overlay.changes(str(scratch)) if not places.is_noise(path)})


def remove(scratch: Path) -> None:
    """Delete the scratch folder, whatever permissions were left in it."""
    for folder, names, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)
