"""Which folders stay really writable, and which changes are not worth reporting."""

import os
import re
import tempfile
from collections.abc import Iterable

# Devices, shared memory and kernel interfaces: a copy of these would be of no use.
SYSTEM = ("/dev", "/proc", "/sys") if os.name == "posix" else ()

_TOOL_FOLDERS = re.compile(r"__pycache__|\.triton|\.nv|torchinductor_.*|torch_extensions")
_TEMPORARY = re.compile(r"tmp[a-z0-9_]{8}.*|(pymp-|torch-shm-dir-|torchelastic_).*")


def inside(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of `folders` or lies below one. All are absolute and normalised."""
    return any(path == top or path.startswith(top.rstrip(os.sep) + os.sep) for top in folders)


def everyday_folders() -> list[str]:
    """Where nearly every script writes: the working, home and temporary folders."""
    return [
        os.path.realpath(path) for path in (".", os.path.expanduser("~"), tempfile.gettempdir())
    ]


def download_caches() -> list[str]:
    """The model download caches, created if need be, since only what exists can be let through."""
    base = _setting("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = _setting("HF_HOME") or os.path.join(base, "huggingface")
    torch_home = _setting("TORCH_HOME") or os.path.join(base, "torch")
    hub = _setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or os.path.join(hugging_face, "hub")
    caches = [
        hub,
        os.path.join(hugging_face, "xet"),
        os.path.join(torch_home, "hub", "checkpoints"),
    ]
    return [path for path in map(os.path.realpath, caches) if _is_only_a_cache(path)]


def _setting(*names: str) -> str:
    value = next(filter(None, map(os.environ.get, names)), "")
    return os.path.expandvars(os.path.expanduser(value))


def _is_only_a_cache(path: str) -> bool:
    """A cache variable may name a folder that also holds the user's work; that one stays shut."""
    datasets = _setting("HF_DATASETS_CACHE")
    precious = everyday_folders() + ([os.path.realpath(datasets)] if datasets else [])
    if any(inside(folder, [path]) for folder in precious):
        return False
    if inside(path, precious[:1]) and precious[0] not in (precious[1], os.sep):
        # Within the project nothing is created, and only a folder already in use is trusted.
        return os.path.isdir(path) and bool(os.listdir(path)) and _holds_only_downloads(path)
    try:
        os.makedirs(path, exist_ok=True)
        return _holds_only_downloads(path)
    except OSError:
        return False


def _holds_only_downloads(path: str) -> bool:
    if path.endswith((os.path.join("hub", "checkpoints"), os.sep + "xet")):
        return True
    known = re.compile(
        r"(models|datasets|spaces|kernels)--.*|\..*|version.*|tmp.*|CACHEDIR.TAG|blobs"
    )
    return all(known.fullmatch(name) for name in os.listdir(path))


def is_noise(path: str) -> bool:
    """Bytecode, compiler caches, and temporary files that the program made for itself."""
    if any(_TOOL_FOLDERS.fullmatch(part) for part in path.split(os.sep)):
        return True
    temp = os.path.realpath(tempfile.gettempdir())
    if not inside(path, [temp]):
        return False
    top = os.path.relpath(path, temp).split(os.sep)[0]
    return bool(_TEMPORARY.fullmatch(top)) and not os.path.lexists(os.path.join(temp, top))
