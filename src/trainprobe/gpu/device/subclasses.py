"""Tensors that wrap others or stand for them: jagged and sharded tensors, and export's fakes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.disguise import translate
from trainprobe.gpu.device.tensors import is_virtual
from trainprobe.gpu.nested import each


def install() -> None:
    _place_wrappers()
    _place_fakes()
    for name in ("nested_tensor", "as_nested_tensor"):
        setattr(torch.nested, name, _jagged_only(getattr(torch.nested, name)))


def _place_wrappers() -> None:
    """Subclasses copy their device from the tensor that they wrap, which answers in disguise."""
    make: Any = torch.Tensor._make_wrapper_subclass

    def make_on_virtual(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        return make(*each(torch.device, translate, args), **kwargs)

    torch.Tensor._make_wrapper_subclass = staticmethod(make_on_virtual)  # type: ignore[method-assign, assignment]


def _place_fakes() -> None:
    """A fake may learn its device from Python or from C++, and the two names must not meet."""

    def store(fake: Any, name: str, value: Any) -> None:
        if name in ("fake_device", "_fake_device"):
            value = translate(value)
        torch.Tensor.__setattr__(fake, name, value)

    FakeTensor.__setattr__ = store  # type: ignore[method-assign]


def _jagged_only(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(make)
    def checked(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        nested = make(*args, **kwargs)
        if nested.layout is torch.strided and is_virtual(nested):
            raise card.refuse("nested tensors are modelled only with layout=torch.jagged")
        return nested

    return checked
