"""torch's tools that would go to the driver, or to C++ that knows only real devices."""

import functools
from typing import Any

import torch

from trainprobe.virtual.backend import DEVICE
from trainprobe.virtual.disguise import translate


def install() -> None:
    _profile_the_host_only()
    _load_scripts_through_the_host()


def _profile_the_host_only() -> None:
    profile: Any = torch.autograd.profiler.profile
    start = profile.__init__

    @functools.wraps(start)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_cuda", None)
        start(self, *args, **kwargs | {"use_device": None, "use_cpu": True})

    profile.__init__ = __init__


def _load_scripts_through_the_host() -> None:
    load = torch.jit.load

    @functools.wraps(load)
    def load_script(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if translate(map_location) != DEVICE:
            return load(f, map_location, *args, **kwargs)
        return load(f, "cpu", *args, **kwargs).to(map_location)

    torch.jit.load = load_script
