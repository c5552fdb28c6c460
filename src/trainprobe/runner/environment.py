"""The environment of a worker, in which only the trial's own device can be seen."""

import os
import sys
from collections.abc import Mapping

from trainprobe.errors import UsageError

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"  # ROCm prefers this one, and reads CUDA's without it
_XPU = "ZE_AFFINITY_MASK"
_SPINS = "2000"  # of an idle OpenMP thread. Its own 300,000 would keep a core from other trials


def worker_environment(device: str | None, inherited: Mapping[str, str]) -> dict[str, str]:
    """`device` is None for the virtual GPU. A real one becomes index 0 of its kind."""
    environment = {**inherited, "MPLBACKEND": "Agg", "PYTHONIOENCODING": "utf-8:backslashreplace"}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import, which precedes protection
    if paths := inherited.get("PYTHONPATH"):  # "." must mean the same wherever the server is
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    if device is None and "OMP_WAIT_POLICY" not in inherited:
        environment.setdefault("GOMP_SPINCOUNT", _SPINS)
    kind = (device or "").partition(":")[0]
    if device is not None and kind == "cuda":
        if _HIP in inherited:
            environment[_HIP] = _select(device, _HIP, inherited)
            environment[_CUDA] = environment[_HIP]
        else:
            environment[_CUDA] = _select(device, _CUDA, inherited)
        return environment
    # On Windows an empty variable is no variable, and hides nothing.
    environment[_CUDA] = "-1" if sys.platform == "win32" else ""
    if _HIP in inherited:
        environment[_HIP] = environment[_CUDA]
    if sys.platform == "darwin":  # or a forked loader worker is ended at its first framework call
        environment["OBJC_DISABLE_INITIALIZE_FORK_SAFETY"] = "YES"
    if device is not None and kind == "xpu":
        environment[_XPU] = _select(device, _XPU, inherited)
    else:
        environment["ONEAPI_DEVICE_SELECTOR"] = "!*:gpu"
    return environment


def with_typed(typed: Mapping[str, str]) -> dict[str, str]:
    """This process's variables under the typed ones. A worker must still find our libraries."""
    paths = os.pathsep.join(filter(None, (each.get("PYTHONPATH") for each in (typed, os.environ))))
    return {**os.environ, **typed, **({"PYTHONPATH": paths} if paths else {})}


def passed_on(typed: Mapping[str, str]) -> dict[str, str]:
    """The typed variables that reach the program as they are."""
    ours = (_CUDA, _HIP, _XPU, "PYTHONPATH")
    return {name: value for name, value in typed.items() if name not in ours}


def listed_cards(typed: Mapping[str, str]) -> int | None:
    """How many cards the typed variables show, if they say."""
    listed = typed.get(_HIP, typed.get(_CUDA))
    return None if listed is None else sum(e.strip() not in ("", "-1") for e in listed.split(","))


def visible_gpus(device: str, count: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables that show `count` GPUs, from `device` on, to that many ranks."""
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return {}
    variable, first = _HIP if _HIP in inherited else _CUDA, int(index or 0)
    chosen = ",".join(_select(f"cuda:{first + n}", variable, inherited) for n in range(count))
    return {_CUDA: chosen, variable: chosen}


def _select(device: str, variable: str, inherited: Mapping[str, str]) -> str:
    index = device.partition(":")[2] or "0"
    if not index.isdecimal():
        raise UsageError(f"Unknown device {device}. Write it like cuda:1.")
    if variable not in inherited:
        return index
    visible = [entry.strip() for entry in inherited[variable].split(",") if entry.strip()]
    if int(index) >= len(visible):
        raise UsageError(
            f"There is no {device} with {variable}={inherited[variable]!r}. "
            "Choose a visible device, or simulate one with --gpu."
        )
    return visible[int(index)]
