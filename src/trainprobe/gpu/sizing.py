"""Hears torch itself take a size from a tensor's values, as in `zeros(lengths[0])` or `x[mask]`.

No Python is called for that, so the CPU's kernels are wrapped. The virtual GPU reads through them.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_OPERATORS = (
    "_local_scalar_dense", "nonzero", "masked_select", "repeat_interleave.Tensor", "_unique2",
    "unique_dim", "unique_consecutive", "bincount",
)  # fmt: skip


def listen(heard: Callable[[bool], None]) -> Callable[[], None]:
    """`heard` is told whether it can be a size. Returns the way to stop, since it is slow."""

    def kernel(name: str, native: Any, keys: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        heard(name != _OPERATORS[0] or not first.is_floating_point())
        return native.call_boxed(keys, first, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # replacing a kernel is the purpose
        for name in _OPERATORS:
            wrapped = functools.partial(
                kernel, name, torch.library.get_kernel(f"aten::{name}", "CPU")
            )
            library.impl(name, wrapped, "CPU", with_keyset=True)
    return library._destroy
