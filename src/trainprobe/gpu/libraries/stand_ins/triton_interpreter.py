"""Triton's own interpreter, for a kernel's real values and for counting its products."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy
import torch
from triton.runtime import interpreter, jit

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.tensors import storage_of
from trainprobe.gpu.libraries.stand_ins.launches import adopt, mirrors
from trainprobe.gpu.nested import each, leaves

_builder = interpreter.interpreter_builder
_MOST_LOADS = 20_000  # in one program; more is a loop that waits for another program
_TABLE = 1 << 16  # elements in the largest tensor of lengths or offsets that steers a program

Grid = tuple[int, ...]


def compute(kernel: Any, grid: Grid, named: dict[str, Any], written: list[torch.Tensor]) -> None:
    """Run every program on copies, and give the written tensors their values."""
    tensors = leaves(torch.Tensor, named)
    copies = mirrors(tensors)
    with host.plain_torch():
        wide: dict[int, torch.Tensor] = {}
        supply = iter([_widened(copy, wide) for copy in copies])
        _run(kernel, grid, each(torch.Tensor, lambda _: next(supply), named))
        for tensor, copy in zip(tensors, copies, strict=True):
            if any(tensor is other for other in written):
                if copy.dtype == torch.bfloat16:
                    _flat(copy).copy_(wide[storage_of(copy).data_ptr()])
                adopt(tensor, copy)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    storage = storage_of(tensor)
    return host.view(storage, tensor.dtype, (storage.nbytes() // tensor.itemsize,), (1,), 0)


def _widened(tensor: torch.Tensor, wide: dict[int, torch.Tensor]) -> torch.Tensor:
    """The interpreter computes with numpy, which has no bf16."""
    if tensor.dtype != torch.bfloat16:
        return tensor
    whole = wide.setdefault(storage_of(tensor).data_ptr(), _flat(tensor).float())
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def flops(kernel: Any, grid: Grid, named: dict[str, Any]) -> float:
    """Those of the grid's middle program, times the grid. No memory is touched."""
    tally = _Tally(leaves(torch.Tensor, named))
    pointers = each(torch.Tensor, _Pointer, named)
    place = _builder.set_grid_idx

    def in_the_middle(*index: int) -> None:
        _builder.set_grid_dim(*grid)
        place(*(size // 2 for size in grid))

    with (
        mock.patch.multiple(
            _builder,
            set_grid_idx=in_the_middle,
            create_masked_load=tally.load,
            create_masked_store=lambda *args: None,
            create_atomic_rmw=lambda kind, pointer, value, *rest: value,
            create_atomic_cas=lambda pointer, expected, *rest: expected,
            create_extern_elementwise=lambda lib, path, symbol, given, *rest: given[0],
            create_dot=tally.dot,
        ),
        host.plain_torch(),
    ):
        _run(kernel, (1,), pointers)
    return tally.flops * float(numpy.prod(grid))


class _Pointer:
    def __init__(self, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr()
        self.dtype, self.data_ptr = tensor.dtype, lambda: address


class _Tally:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.flops, self._loads = 0.0, 0
        small = [t for t in tensors if not t.is_floating_point() and 0 < t.numel() <= _TABLE]
        self._tables = [(t.data_ptr(), values.read(t)[0].flatten().numpy()) for t in small]

    def load(self, pointers: Any, *rest: Any) -> Any:
        self._loads += 1
        if self._loads > _MOST_LOADS:
            raise RuntimeError("the program does not end")
        kind = pointers.get_element_ty()
        found = numpy.ones(pointers.data.shape, interpreter._get_np_dtype(kind))
        for start, table in self._tables:
            index = (pointers.data.astype(numpy.int64) - start) // table.itemsize
            inside = (index >= 0) & (index < len(table))
            found[inside] = table[index[inside]]
        return interpreter.TensorHandle(found, kind)

    def dot(self, left: Any, right: Any, total: Any, *rest: Any) -> Any:
        self.flops += 2.0 * left.data.size * right.data.shape[-1]
        return total


_interpreted = functools.cache(lambda kernel: interpreter.InterpretedFunction(kernel.fn))


def _run(kernel: Any, grid: Grid, named: dict[str, Any]) -> None:
    with _on_the_host(), numpy.errstate(all="ignore"):
        _interpreted(kernel).run(grid=grid, warmup=False, **named)


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    """Kernels call other compiled functions, and the arguments are where they need to be."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function)(*args, **kwargs)

    with (
        mock.patch.object(jit.JITFunction, "__call__", call),
        mock.patch.multiple(
            interpreter.GridExecutor,
            _init_args_hst=lambda self, args, kwargs: (args, kwargs),
            _restore_args_dev=lambda *args: None,
        ),
    ):
        yield
