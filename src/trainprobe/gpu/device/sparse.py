"""Sparse COO tensors, as far as sparse gradients and graph convolutions need them.

Their indices and values are ordinary virtual tensors. Kernels that only pass those on are shared
with the CPU; those that would read them are written here with dense operators.
"""

import functools
import math
from typing import Any

import torch

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.disguise import translate
from trainprobe.gpu.device.execute import execute

aten = torch.ops.aten
Tensor = torch.Tensor

_KEY = "SparsePrivateUse1"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
_SHARED = (
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_coalesced_",
    "_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced",
    "empty.memory_format", "empty_like", "zeros.out", "zero_", "clone", "copy_",
    "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_",
    "div.Tensor", "div_.Tensor", "div.out", "neg", "pow.Tensor_Scalar", "sqrt", "abs", "sum",
)  # fmt: skip


def install() -> None:
    for name in _SHARED:
        if (op := backend.find(name)) is not None:
            backend.implement(name, functools.partial(op._handle.redispatch_boxed, _CPU_KEYS), _KEY)
    kernels: dict[str, Any] = {
        "_coalesce": _coalesce,
        "add.Tensor": _add,
        "add_.Tensor": _add_in_place,
        "mul.Tensor": _multiply,
        "mul_.Tensor": lambda tensor, factor: tensor.copy_(_multiply(tensor, factor)),
        "mul.out": lambda tensor, factor, out: out.copy_(_multiply(tensor, factor)),
        "add.out": lambda tensor, other, out, alpha=1: out.copy_(_add(tensor, other, alpha)),
        "sparse_mask": _mask,
        "_to_dense": _to_dense,
        "mm": _product,
        "addmm": _add_product,
    }
    for name, kernel in kernels.items():
        backend.implement(name, kernel, _KEY)
    backend.implement("_to_sparse", _from_dense, backend.KEY)
    backend.implement("_embedding_bag_backward", _bag_backward, backend.KEY)
    backend.implement("_to_copy", _to_copy, _KEY, "SparseCUDA")
    _construct_then_move()


def _construct_then_move() -> None:
    """Asked for "cuda", the constructor would leave the tensor on the CPU."""
    construct = torch.sparse_coo_tensor

    @functools.wraps(construct)
    def sparse_coo_tensor(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if translate(device) != DEVICE:
            return construct(*args, device=device, **kwargs)
        needs_gradient = kwargs.pop("requires_grad", False)
        tensor = construct(*args, **kwargs).to(DEVICE)
        return tensor.requires_grad_() if needs_gradient else tensor

    torch.sparse_coo_tensor = sparse_coo_tensor


def _make(indices: Tensor, values: Tensor, shape: Any, coalesced: bool = False) -> Tensor:
    card.assume("Scratch memory of the kernels for sparse tensors is approximate.")
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices), values.dim() - 1, shape, indices, values, dtype=values.dtype,
        layout=torch.sparse_coo, device=DEVICE if not values.is_cpu else values.device,
        is_coalesced=coalesced,
    )  # fmt: skip


def _to_copy(tensor: Tensor, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    device = tensor.device if device is None else device
    indices = tensor._indices().to(device, copy=True)
    values = tensor._values().to(device, dtype or tensor.dtype, copy=True)
    return _make(indices, values, tensor.shape, tensor.is_coalesced())


def _from_dense(tensor: Tensor, **options: Any) -> Tensor:
    if options.get("layout") not in (None, torch.sparse_coo) or options.get("dense_dim"):
        raise card.refuse("only plain COO sparse tensors are modelled")
    indices = tensor.nonzero().T.contiguous()
    return _make(indices, tensor[tuple(indices)], tensor.shape, coalesced=True)


def _bag_backward(*args: Any) -> Tensor:
    gradient, indices, offsets, _, sizes, _, rows, by_frequency, mode, is_sparse, *rest = args
    if not is_sparse:
        return execute(aten._embedding_bag_backward.default, *args)
    places = torch.arange(len(indices), device=DEVICE, dtype=offsets.dtype)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    return aten._embedding_bag_sparse_backward(
        gradient, indices, offsets, bags, sizes, rows, by_frequency, mode, *rest
    )


def _coalesce(tensor: Tensor) -> Tensor:
    indices, values = tensor._indices(), tensor._values()
    shape = tensor.shape[: len(indices)]
    flat = sum(row * math.prod(shape[axis + 1 :]) for axis, row in enumerate(indices))
    distinct, places = torch.unique(flat, return_inverse=True)
    # CUDA allocates for as many rows as it was given, and then narrows.
    summed = torch.zeros_like(values).index_add_(0, places, values)[: len(distinct)]
    return _make(torch.stack(torch.unravel_index(distinct, shape)), summed, tensor.shape, True)


def _scaled(values: Tensor, factor: Any) -> Tensor:
    return values if factor == 1 else values * factor


def _add(tensor: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    if not tensor.is_sparse:
        return _add_in_place(tensor.clone(), other, alpha)
    if not other.is_sparse:
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    parts = [(t._indices(), _scaled(t._values(), k)) for t, k in ((tensor, 1), (other, alpha))]
    indices, values = zip(*(parts[1:] if not tensor._nnz() else parts), strict=True)
    total = _make(torch.cat(indices, 1), torch.cat(values), tensor.shape)
    # As on CUDA, repeated indices are merged only once they outnumber the elements.
    return total.coalesce() if total._nnz() > total.numel() else total


def _add_in_place(tensor: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    if tensor.is_sparse:
        return tensor.copy_(_add(tensor, other, alpha))
    values = _scaled(other._values(), alpha).to(tensor.dtype)
    return tensor.index_put_(tuple(other._indices()), values, accumulate=True)


def _multiply(tensor: Tensor, factor: Any) -> Tensor:
    if not getattr(tensor, "is_sparse", False):
        tensor, factor = factor, tensor
    if isinstance(factor, Tensor) and factor.dim():
        raise card.refuse("a sparse tensor can be multiplied only by a number")
    values = tensor._values() * factor
    return _make(tensor._indices().clone(), values, tensor.shape, tensor.is_coalesced())


def _mask(dense: Tensor, mask: Tensor) -> Tensor:
    indices = mask._indices()
    return _make(indices.clone(), dense[tuple(indices)], mask.shape, mask.is_coalesced())


def _to_dense(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _add_in_place(tensor._values().new_zeros(tensor.shape), tensor)


def _product(sparse: Tensor, dense: Tensor) -> Tensor:
    """A weighted sum of rows, which like cuSPARSE makes nothing as large as the gathered rows."""
    if dense.is_sparse or not sparse.is_sparse:
        raise card.refuse("only the product of a sparse and a dense matrix is modelled")
    rows, order = sparse._indices()[0].sort()
    starts = torch.searchsorted(rows, torch.arange(len(sparse), device=rows.device))
    columns, weights = sparse._indices()[1][order], sparse._values()[order]
    return aten._embedding_bag_forward_only(dense, columns, starts, False, 0, False, weights)[0]


def _add_product(base: Tensor, sparse: Tensor, dense: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _scaled(_product(sparse, dense), alpha)
    return product.add_(base, alpha=beta) if beta else product
