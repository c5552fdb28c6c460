"""torch's tools that would go to the driver, or to C++ that knows only real devices."""

import contextlib
import functools
from typing import Any

import torch

from trainprobe.gpu.device import subclasses
from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.disguise import translate


def install() -> None:
    _profile_the_host_only()
    _label_optimizers_only_for_a_profiler()
    _load_scripts_through_the_host()
    _let_lazy_parameters_move()
    subclasses.install()


def _profile_the_host_only() -> None:
    profile: Any = torch.autograd.profiler.profile
    start = profile.__init__

    @functools.wraps(start)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_cuda", None)
        start(self, *args, **kwargs | {"use_device": None, "use_cpu": True})

    profile.__init__ = __init__


def _label_optimizers_only_for_a_profiler() -> None:
    """The two labels of each step would take a twentieth of a replayed one."""
    unlabelled = contextlib.nullcontext()

    def new(cls: type, name: str = "", *args: Any, **kwargs: Any) -> Any:
        is_idle = name.startswith("Optimizer.") and not torch.autograd._profiler_enabled()
        return unlabelled if is_idle else object.__new__(cls)

    label: Any = torch.autograd.profiler.record_function
    label.__new__ = staticmethod(new)


def _load_scripts_through_the_host() -> None:
    load = torch.jit.load

    @functools.wraps(load)
    def load_script(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if translate(map_location) != DEVICE:
            return load(f, map_location, *args, **kwargs)
        return load(f, "cpu", *args, **kwargs).to(map_location)

    torch.jit.load = load_script


def _let_lazy_parameters_move() -> None:
    """They refuse all but a list of methods, and hide their shape from our Python kernels."""
    lazy: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]

    def on_data(name: str) -> Any:
        def convert(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            with torch._C.DisableTorchFunctionSubclass():
                data = getattr(self.data, name)(*args, **kwargs)
                # A module keeps its parameter and takes the data, but replaces its buffer.
                is_parameter = isinstance(self, torch.nn.Parameter)
                return data if is_parameter else data.as_subclass(type(self))

        return convert

    for name in ("to", "cuda", "cpu", "half", "float", "double"):
        setattr(lazy, name, on_data(name))
