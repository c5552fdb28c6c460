"""Tensors on the virtual GPU.

They are plain tensors whose data pointer is the simulated address. Like a CUDA pointer, it is
never read on the host; any values are found through the storage's `Buffer`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device.backend import CPU_KEYS, DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Held
from trainprobe.records.activity import TensorSpec

BLANK = object()  # the contents of memory that nothing has written
NARROW = (torch.float16, torch.bfloat16)
MASKS = (torch.bool, torch.uint8)

_set = functools.partial(  # on_cpu_kernel, less a call in Python for every tensor
    torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed,
    CPU_KEYS,
)
_create = torch._C._acc.create_empty_tensor
_wrap_pointer = torch._C._construct_storage_from_data_pointer
storage_of: Any = torch._C.TensorBase.untyped_storage
true_device: Any = torch._C.TensorBase.device.__get__


class Layout(NamedTuple):
    """The form of a new tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls.strided(tensor.shape, tensor.stride(), tensor.dtype)

    @classmethod
    def strided(cls, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> "Layout":
        return cls(tuple(shape), tuple(stride), dtype, span(shape, stride) * dtype.itemsize)

    def spec(self) -> TensorSpec:
        name = str(self.dtype).removeprefix("torch.")
        return TensorSpec(self.shape, self.stride, name, self.dtype.itemsize)


class Buffer:
    """The memory behind one storage, freed when the storage dies.

    `node` and `index` say where its values come from; a node of None means that they are unknown.
    """

    __slots__ = ("held", "index", "ledger", "nbytes", "node")

    def __init__(self, nbytes: int) -> None:
        self.held: Held | None = None
        self.ledger = card.ledger
        self.node: Any = BLANK
        self.index = 0
        self.nbytes = nbytes
        if nbytes:
            self.held = self.ledger.take(nbytes, card.thread.stream)

    def __del__(self) -> None:
        if self.held is not None:
            self.ledger.give_back(self.held)


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage a tensor reaches over."""
    total = 1
    for size, step in zip(shape, stride, strict=True):
        if size == 0:
            return 0
        total += (size - 1) * step
    return total


def new_storage(nbytes: int) -> Any:
    buffer = Buffer(nbytes)
    storage: Any = _wrap_pointer(buffer.held[0].address if buffer.held else 0, DEVICE, nbytes)
    storage.buffer = buffer  # torch keeps this object for as long as any tensor uses the storage
    return storage


def point(
    tensor: torch.Tensor, storage: Any, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """Make `tensor` a view of `storage`, unseen by autograd."""
    _set(tensor, storage, offset, shape, stride)
    return tensor


def new_tensor(layout: Layout) -> torch.Tensor:
    shape, stride, dtype, nbytes = layout
    if dtype is torch.float64 and card.kind == "mps":
        raise TypeError("MPS has no float64. Convert the tensor to float32 before moving it there.")
    tensor = _create((0,), dtype)
    _set(tensor, new_storage(nbytes), 0, shape, stride)
    return tensor


def view_of(
    storage: Any, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int], offset: int
) -> torch.Tensor:
    return point(_create((0,), dtype), storage, offset, shape, stride)


def as_bytes(storage: Any) -> torch.Tensor:
    return view_of(storage, torch.uint8, (storage.buffer.nbytes,), (1,), 0)


def buffer_of(tensor: torch.Tensor) -> Buffer:
    storage = storage_of(tensor)
    try:
        return storage.buffer
    except AttributeError:  # the empty storage that torch gives a tensor before set_()
        storage.buffer = Buffer(0)
        return storage.buffer


def is_virtual(tensor: torch.Tensor) -> bool:
    # Under a torch function mode, even the native property comes back through the disguise.
    return true_device(tensor) in (DEVICE, card.device)
