"""The portable layer: put a shadow between Python code and the file system."""

import builtins
import contextlib
import errno
import io
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from trainprobe.when_imported import adjust_imports, when_imported
from trainprobe.worker.protect import native
from trainprobe.worker.protect.files import WRITE_FLAGS, Files
from trainprobe.worker.protect.patching import Replacement, rebind
from trainprobe.worker.protect.shadow import Shadow, real_open

_CAPABILITIES = ("dir_fd", "fd", "follow_symlinks", "effective_ids")


def install(shadow: Shadow) -> None:
    files = Files(shadow)
    opener = Replacement(real_open, files.builtin_open)
    pairs = [(real_open, opener)]
    for name, function in files.os_functions().items():
        original = getattr(os, name)
        pairs.append((original, Replacement(original, function)))
        for capable in (getattr(os, f"supports_{what}") for what in _CAPABILITIES):
            if original in capable:
                capable.add(pairs[-1][1])
    rebind(pairs, aliases=True)
    builtins.open = io.open = opener
    when_imported("numpy", lambda numpy: _patch_numpy(numpy, opener))
    native.install(shadow)
    adjust_imports(lambda name, path, spec: spec or _find_written(shadow, name, path))
    SourceFileLoader.set_data = _write_bytecode  # type: ignore[method-assign]
    if sys.platform == "win32":
        _patch_windows()


def divert_temporary_files(folder: str) -> None:
    """Compilers and sockets need a temporary folder that is real."""
    tempfile.tempdir = folder
    os.environ.update(dict.fromkeys(["TMPDIR", *["TEMP", "TMP"] * (os.name == "nt")], folder))
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        os.environ[name] = os.path.join(folder, name.lower())


def refuse_stray_writes(shadow: Shadow) -> None:
    """Without Landlock, stop at least a write through `io.FileIO` or an `open` saved earlier."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int) or not args[2] & WRITE_FLAGS:
            return
        if sys._getframe(1).f_globals.get("__name__") not in _OPENS_SAFELY:
            path = os.fsdecode(args[0])
            if not (path.startswith(shadow.root) or shadow.find(path).direct):
                raise PermissionError(errno.EACCES, "trainprobe cannot redirect this write", path)

    sys.addaudithook(audit)


_OPENS_SAFELY = (Files.__module__, Shadow.__module__)


def _patch_numpy(numpy: ModuleType, opener: Replacement) -> None:
    """`savetxt` and `loadtxt` take `open` from a table that is filled on import."""
    with contextlib.suppress(AttributeError):
        numpy.lib._datasource._file_openers._file_openers[None] = opener


def _patch_windows() -> None:
    """There, these go to the system without passing through `os`."""
    import _winapi
    import genericpath
    import stat

    def test(is_kind: Any, status: Any) -> Any:
        def function(path: Any) -> bool:
            try:
                return bool(is_kind(status(path).st_mode))
            except (OSError, ValueError):
                return False

        return function

    kinds = {"exists": bool, "isdir": stat.S_ISDIR, "isfile": stat.S_ISREG}
    for module in (os.path, genericpath):
        vars(module).update({name: test(kind, os.stat) for name, kind in kinds.items()})
        vars(module)["lexists"] = test(bool, os.lstat)
    vars(_winapi).pop("CopyFile2", None)


def _write_bytecode(self: Any, path: str, data: Any, **_: Any) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.{os.getpid()}", "wb") as file:
            file.write(data)
        os.replace(file.name, path)


def _find_written(shadow: Shadow, name: str, path: Any) -> ModuleSpec | None:
    """Finds modules that the script wrote, as `trust_remote_code` does, and mounted ones."""
    folders = {name: shadow.find(name) for name in (os.fspath(e) or "." for e in path or sys.path)}
    copies = [folder.copy for folder in folders.values() if folder.copy_mode]
    copies += [folder.path for name, folder in folders.items() if not folder.is_at(name)]
    return PathFinder.find_spec(name, copies) if copies else None
