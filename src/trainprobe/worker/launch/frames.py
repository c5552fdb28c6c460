"""Telling the user's code from ours and from libraries'."""

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path

_OURS = str(Path(__file__).resolve().parents[2]) + os.sep
_STDLIB = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__))
)
_INSTALLED = {"site-packages", "dist-packages"}
# Libraries that import torch. They are never taken for the user's code, unless they lie beside it.
LIBRARIES = {
    "accelerate", "bitsandbytes", "diffusers", "liger_kernel", "lightning", "peft",
    "pytorch_lightning", "sentence_transformers", "timm", "torch", "torch_geometric",
    "torchmetrics", "torchvision", "transformers", "trl",
}  # fmt: skip
_NATIVE = (".pyx", ".pxd", ".pxi", ".c", ".so", ".pyd")


@functools.cache
def is_own_file(filename: str) -> bool:
    """Whether the file is part of trainprobe."""
    return os.path.isabs(filename) and os.path.realpath(filename).startswith(_OURS)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether code with this file name is the user's own. Notebook cells are."""
    if not filename or filename.startswith("<") or filename.endswith(_NATIVE):
        return False
    # Both spellings count: some installers fill site-packages with links.
    paths = (filename, os.path.realpath(filename)) if os.path.isabs(filename) else (filename,)
    if any(path.startswith(_STDLIB) or _INSTALLED & set(path.split(os.sep)) for path in paths):
        return False
    return not (is_own_file(filename) or _is_installed_elsewhere(Path(filename)))


def _is_installed_elsewhere(file: Path) -> bool:
    """As by `pip install --target`, or as an editable clone of a well-known library."""
    if not file.is_absolute():
        return False
    package = next((p for p in reversed(file.parents[:-1]) if (p / "__init__.py").is_file()), None)
    if package is None or file.is_relative_to(os.path.abspath(sys.path[0])):
        return False
    return package.name in LIBRARIES or _holds_installed(package.parent, package.name)


@functools.cache
def _holds_installed(folder: Path, package: str) -> bool:
    records = (each.read_bytes() for each in folder.glob("*.dist-info/RECORD"))
    return any(os.fsencode(f"{package}/__init__.py,") in record for record in records)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def format_traceback(error: BaseException) -> str:
    """The traceback that Python would print, causes included, without trainprobe's frames."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        link = pending.pop()
        link.stack[:] = _without_ours(link.stack)
        linked = [link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ())]
        pending += [other for other in linked if other is not None]
    return "".join(summary.format())


def _without_ours(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    kept = []
    ours = False
    for frame in stack:
        # The import system's frames are ours when we called it.
        ours = is_own_file(frame.filename) or (ours and frame.filename.startswith("<frozen "))
        if not ours:
            kept.append(frame)
    return kept
