"""Libraries that open files from C, C++ or Rust: their path arguments are swapped for copies."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from trainprobe.when_imported import when_imported
from trainprobe.worker.protect.patching import Replacement, find, rebind
from trainprobe.worker.protect.shadow import Shadow

# How a call uses its path. MODE looks at the argument that follows, as `open` does.
READ, WRITE, UPDATE, MODE, FOLDER, MAP, SQLITE, LMDB = range(8)


@dataclass(frozen=True)
class Call:
    name: str
    position: int
    keyword: str
    use: int


CALLS = {
    "torch": [
        Call("save", 1, "f", WRITE),
        Call("load", 0, "f", READ),
        Call("from_file", 0, "filename", MAP),
        Call("jit.load", 0, "f", READ),
        Call("_C.ScriptModule.save", 1, "filename", WRITE),
        Call("jit.ScriptFunction.save", 1, "filename", WRITE),
        Call("profiler.profile.export_chrome_trace", 1, "path", WRITE),
    ],
    "torch.export": [Call("save", 1, "f", WRITE), Call("load", 0, "f", READ)],
    "torchvision.io": [
        Call("write_file", 0, "filename", WRITE),
        Call("read_file", 0, "path", READ),
    ],
    "safetensors": [
        Call("serialize_file", 1, "filename", WRITE),
        Call("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        Call("Tokenizer.save", 1, "path", WRITE),
        Call("Tokenizer.from_file", 0, "path", READ),
    ],
    "cv2": [
        Call("imwrite", 0, "filename", WRITE),
        Call("imwritemulti", 0, "filename", WRITE),
        Call("imread", 0, "filename", READ),
        Call("VideoWriter", 0, "filename", WRITE),
        Call("VideoCapture", 0, "filename", READ),
    ],
    "h5py": [Call("File.__init__", 1, "name", MODE), Call("is_hdf5", 0, "fname", READ)],
    "sqlite3": [Call("connect", 0, "database", SQLITE)],
    "lmdb": [Call("open", 0, "path", LMDB)],
    "onnxruntime": [Call("InferenceSession.__init__", 1, "path_or_bytes", READ)],
    "pyarrow": [
        Call("OSFile", 0, "path", MODE),
        Call("memory_map", 0, "path", MODE),
        Call("output_stream", 0, "source", WRITE),
        Call("input_stream", 0, "source", READ),
        Call("ipc.new_file", 0, "sink", WRITE),
        Call("ipc.new_stream", 0, "sink", WRITE),
        Call("ipc.open_file", 0, "source", READ),
        Call("ipc.open_stream", 0, "source", READ),
    ],
    "pyarrow.parquet": [
        Call("ParquetWriter.__init__", 1, "where", WRITE),
        Call("ParquetFile.__init__", 1, "source", READ),
        Call("read_table", 0, "source", READ),
    ],
    "pyarrow.dataset": [
        Call("write_dataset", 1, "base_dir", FOLDER),
        Call("dataset", 0, "source", READ),
    ],
    "pyarrow.feather": [
        Call("write_feather", 1, "dest", WRITE),
        Call("read_table", 0, "source", READ),
    ],
    "pyarrow.csv": [
        Call("write_csv", 1, "output_file", WRITE),
        Call("read_csv", 0, "input_file", READ),
    ],
}


def install(shadow: Shadow) -> None:
    for module, calls in CALLS.items():
        when_imported(module, functools.partial(_patch, shadow, calls))


def _patch(shadow: Shadow, calls: list[Call], module: ModuleType) -> None:
    replaced = []
    for call in calls:
        found = find(module, call.name)
        if found is None:
            continue
        original = getattr(*found)
        function = _swapping_path(shadow, call, original)
        replacement: Any
        if inspect.isclass(original):
            replacement = _class_like(original, function)
        elif inspect.isbuiltin(original) and not _is_method(*found):
            replacement = Replacement(original, function)
        else:
            replacement = functools.wraps(original)(function)
        setattr(*found, replacement)
        replaced.append((original, replacement))
    rebind(replaced)


def _is_method(owner: Any, name: str) -> bool:
    """A pybind11 method looks like a built-in function until it is looked up statically."""
    return type(inspect.getattr_static(owner, name, None)).__name__ == "instancemethod"


def _class_like(original: type, construct: Callable[..., Any]) -> type:
    """Native classes cannot be patched. This one makes, and passes for, the original."""

    class Delegating(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Delegating(original.__name__, (), {"__module__": original.__module__})


def _swapping_path(shadow: Shadow, call: Call, original: Any) -> Callable[..., Any]:
    def function(*given: Any, **options: Any) -> Any:
        args = list(given)
        settings = {"mode": next(iter(args[call.position + 1 :]), "r"), **options}
        if call.position < len(args):
            args[call.position] = _swap(shadow, args[call.position], call.use, settings)
        elif call.keyword in options:
            options[call.keyword] = _swap(shadow, options[call.keyword], call.use, settings)
        return original(*args, **options)

    return function


def _swap(shadow: Shadow, given: Any, use: int, settings: dict[str, Any]) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    path = os.fsdecode(given)
    if use == SQLITE and path.startswith("file:"):
        return _swap_sqlite_uri(shadow, path)
    if path in ("", ":memory:") or "://" in path:
        return given
    node = shadow.find(path)
    if use == MODE:
        mode = str(settings["mode"]).rstrip("b")
        use = {"r": READ, "w": WRITE}.get(mode, UPDATE)
    elif use == MAP:
        use = UPDATE if settings.get("shared", settings["mode"]) is True else READ
    elif use == LMDB:
        use = READ if settings.get("readonly") else UPDATE
    if use == READ and not node.copy_mode:
        return given if node.is_at(path) else node.readable
    if node.is_folder:
        return shadow.export(node)
    if use == FOLDER:
        os.makedirs(path)
    return node.readable if use == READ else shadow.writable(node, contents=use != WRITE)


def _swap_sqlite_uri(shadow: Shadow, uri: str) -> str:
    parts = urlsplit(uri)
    if "mode=memory" in parts.query:
        return uri
    use = READ if "mode=ro" in parts.query else UPDATE
    return f"file:{quote(_swap(shadow, unquote(parts.path), use, {}), '/:')}?{parts.query}"
