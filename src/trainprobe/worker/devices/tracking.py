"""Counts live tensor bytes on devices whose allocator keeps no peak."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # torch documents this import path

from trainprobe.worker.devices.base import local_part


class TensorTracker(TorchDispatchMode):
    """Sees every operator's outputs in the thread that entered it, and in its backward passes."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.live = self.operators = 0
        self._peak = 0
        self._kind = kind
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing while it is active."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a distributed tensor runs plain operators, which come back here
        result = func(*args, **(kwargs or {}))
        self.operators += 1
        for value in result if isinstance(result, list | tuple) else [result]:
            if isinstance(value, torch.Tensor):
                self.note(value)
        return result

    def follow_resizes(self) -> None:
        """FSDP frees and regrows storages without any operator."""
        resize = torch.UntypedStorage.resize_

        def resize_(storage: Any, size: int) -> Any:
            resize(storage, size)
            if id(storage) in self._sizes:
                self.resized(id(storage), size)
            return storage

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]

    def note(self, tensor: torch.Tensor) -> None:
        tensor = local_part(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or tensor.device.type != self._kind:
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.resized(id(storage), storage.nbytes())

    def resized(self, key: int, size: int) -> None:
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self._peak = max(self._peak, self.live)

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self.live
        return max(peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
