"""--mount: folders that the program sees at another path."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence

from trainprobe.errors import UsageError
from trainprobe.worker.protect.places import SYSTEM, inside

Mounts = dict[str, str]  # the real folder by the path that shows it, parents first

_NAMED_PATH = re.compile(r"""(?:^|[\s'"(=])((?:/|\.\./input/)[\w.@+-][^\s'",:;)]*)""")
_MISSING = re.compile(r"no such|not (be )?f[io]u?nd|n.t (exist|find)|repo.id|denied", re.IGNORECASE)


def parse_mounts(given: Sequence[str] | str, folder: str) -> Mounts:
    """`folder` is where the program starts. Raises UsageError."""
    mounts: Mounts = {}
    for item in [given] if isinstance(given, str) else given:
        seen, _, real = str(item).partition("=")
        if not (seen and real):
            raise UsageError(
                f"--mount {item}: write it as PATH=FOLDER, as in /kaggle/input=./data."
            )
        point = _resolved(os.path.join(folder, os.path.expanduser(seen)))
        source = os.path.realpath(os.path.expanduser(real))
        if problem := _problem(point, source, real, folder):
            raise UsageError(f"--mount {item}: {problem}")
        if mounts.setdefault(point, source) != source:
            raise UsageError(f"--mount {item}: {seen} is given twice. Keep one.")
    return dict(sorted((_as_on_kaggle(mounts, folder) | mounts).items()))


def _resolved(path: str) -> str:
    """The last part may be a link that leads nowhere on this machine."""
    parent, name = os.path.split(os.path.abspath(path))
    whole = os.path.join(os.path.realpath(parent), name)
    return os.path.realpath(whole) if os.path.exists(whole) else whole


def _problem(point: str, source: str, typed: str, folder: str) -> str:
    if not os.path.isdir(source):
        return f"{typed} is not a folder. After = comes the folder on this machine."
    if os.path.lexists(point) and not os.path.isdir(point):
        return f"{point} is a file or a broken link here. Name a folder's path."
    needed = map(os.path.realpath, (folder, os.getcwd(), sys.prefix, tempfile.gettempdir()))
    if inside(point, SYSTEM) or any(inside(path, [point]) for path in needed):
        return f"that would hide {point}, which the run needs. Name a path below it."
    if inside(point, [source]) or inside(source, [point]):
        return "one lies inside the other. Name two separate folders."
    return ""


def _as_on_kaggle(mounts: Mounts, folder: str) -> Mounts:
    """A notebook there starts in /kaggle/working, and so also finds its data in ../input."""
    inputs, working = _resolved("/kaggle/input"), _resolved("/kaggle/working")
    beside = _resolved(os.path.join(folder, os.pardir, "input"))
    implied = {beside + p.removeprefix(inputs): s for p, s in mounts.items() if inside(p, [inputs])}
    implied |= {working: os.path.realpath(folder)} if implied else {}
    return {p: s for p, s in implied.items() if not (os.path.lexists(p) or inside(p, [s]))}


def suggestion(errors: Iterable[BaseException]) -> str:
    """The sentence to add, if an error is about a folder that only another machine has."""
    for error in errors:
        named = [error.filename] if isinstance(error, OSError) and error.filename else []
        text = "" if named else str(error)
        for path in named or (_NAMED_PATH.findall(text) if _MISSING.search(text) else []):
            path = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else str(path)
            folder = os.path.dirname(path) if os.path.splitext(path.rstrip("."))[1] else path
            if path.startswith(("/", "../input/")) and not os.path.exists(folder):
                return f" To show it a folder of yours there, pass --mount {folder}=FOLDER."
    return ""
