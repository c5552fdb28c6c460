"""Checkpoints of unknown values: not read when loading, and left as holes when saving."""

import contextlib
import functools
import json
import os
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from trainprobe.gpu.device import hollow
from trainprobe.gpu.device.card import card
from trainprobe.when_imported import when_imported

_WORTH_IT = 1 << 26  # bytes in a file, below which it is simply read or written
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def install() -> None:
    _save_with_holes()
    _map_large_files()
    when_imported("safetensors.torch", _save_safetensors_with_holes)
    when_imported("transformers.modeling_utils", _skip_pretrained_weights)
    when_imported("diffusers.models.model_loading_utils", _skip_diffusers_weights)


class _SparseArchive:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if hasattr(data, "hollow") and size > hollow.LARGE:
            self._archive.write_record_metadata(name, size)
        else:
            self._archive.write_record(name, data, size)


def _save_with_holes() -> None:
    save, open_archive = torch.serialization._save, torch.serialization._open_zipfile_writer

    def saving(what: Any, archive: Any, *rest: Any) -> Any:
        return save(what, _SparseArchive(archive), *rest)

    def opening(name_or_buffer: Any) -> Any:
        if isinstance(name_or_buffer, str | os.PathLike):
            _make_way(name_or_buffer)
        return open_archive(name_or_buffer)

    torch.serialization._save, torch.serialization._open_zipfile_writer = saving, opening


def _make_way(path: Any) -> None:
    """A file system waits for the disk when a large file is overwritten, but not when it is new."""
    with contextlib.suppress(OSError):
        old = os.lstat(path)
        if old.st_size > _WORTH_IT and old.st_nlink == 1 and os.access(path, os.W_OK):
            os.unlink(path)


def _map_large_files() -> None:
    """Mapped, the pages of weights that go straight to the virtual GPU are never read."""
    load = torch.load

    @functools.wraps(load)
    def mapping(f: Any, *args: Any, **kwargs: Any) -> Any:
        named = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        large = named and not card.real and os.path.getsize(f) > 8 * _WORTH_IT
        if large and kwargs.get("mmap") is None and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return load(f, *args, **kwargs)

    torch.load = mapping


def _save_safetensors_with_holes(module: ModuleType) -> None:
    save_file = module.save_file

    @functools.wraps(save_file)
    def saving(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        known = all(getattr(tensor, "dtype", None) in _CODES for tensor in tensors.values())
        if card.real or not known or sum(t.nbytes for t in tensors.values()) < _WORTH_IT:
            save_file(tensors, filename, metadata)
        else:
            _write_safetensors(tensors, filename, metadata)

    module.save_file = saving  # type: ignore[attr-defined]


def _write_safetensors(tensors: dict[str, torch.Tensor], filename: Any, metadata: Any) -> None:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.nbytes  # widest first, which keeps each one aligned
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, tensor in tensors.items():
            if not hollow.is_hollow(data := tensor.detach().cpu()):
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(data.contiguous().view(-1).view(torch.uint8).numpy().tobytes())


class _Unread:
    """Stands for an open safetensors file, or for one tensor's slice in it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> "_Unread":
        return _Unread(self._real.__enter__())

    def __exit__(self, *error: object) -> None:
        self._real.__exit__(*error)

    def get_slice(self, name: str) -> "_Unread":
        return _Unread(self._real.get_slice(name))

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)._hollow_or(..., lambda: self._real.get_tensor(name))

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._hollow_or(index, lambda: self._real[index])

    def _hollow_or(self, index: Any, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        shape, dtype = self._real.get_shape(), _DTYPES.get(self._real.get_dtype())
        packed = dtype in (torch.uint8, torch.int8)  # a quantised weight
        if dtype is None or not hollow.is_large(shape, torch.float16 if packed else dtype):
            return read()
        return hollow.like(torch.empty(shape, dtype=dtype, device="meta")[index].contiguous())


def _skip_pretrained_weights(module: Any) -> None:
    """Only for from_pretrained: elsewhere, a safetensors file may hold data."""
    if real_open := getattr(module, "safe_open", None):
        module.safe_open = lambda *args, **kwargs: _Unread(real_open(*args, **kwargs))


def _skip_diffusers_weights(module: Any) -> None:
    """It maps the file, and would read all of it to change the weights' type."""
    load = module.load_state_dict

    def unread(weight: Any) -> Any:
        is_ours = type(weight) is torch.Tensor and weight.is_cpu
        if is_ours and hollow.is_large(weight.shape, weight.dtype):
            return hollow.like(weight.to("meta"), is_mapped=True)
        return weight

    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        state = load(*args, **kwargs)
        if isinstance(state, dict):
            state.update({name: unread(weight) for name, weight in state.items()})
        return state

    module.load_state_dict = loading
