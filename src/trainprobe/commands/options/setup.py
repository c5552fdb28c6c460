"""What every question starts from: the target and where to run it, checked before any work."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cloudpickle

from trainprobe.commands.options.worlds import Counts, make_worlds, parallel_target
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpus
from trainprobe.gpu.catalogue.local import local_accelerator
from trainprobe.job import Job
from trainprobe.records.trial import Target, Trial
from trainprobe.runner.targets import parse_target
from trainprobe.units import parse_duration, parse_size
from trainprobe.worker.protect import guard

TargetLike = str | os.PathLike[str] | Sequence[str] | Job
Settings = Mapping[str, object] | Sequence[str]

COMMON_GPUS = "t4,rtx4090,a100-80gb"
_DEVICE = re.compile(r"cpu|mps|(cuda|xpu)(:\d+)?")


def check_epochs(epochs: float | None) -> None:
    if epochs is not None and not 0 < epochs < math.inf:
        raise UsageError("--epochs must be more than zero, as in --epochs 10.")


def make_target(target: TargetLike, args: Sequence[object] = (), settings: Settings = ()) -> Target:
    """A target from a command line, its words, or a live Job. `args` are appended."""
    extra = [str(word) for word in (_words(args) if isinstance(args, str) else args)]
    if isinstance(target, Job):
        return Target("job", "Job", tuple(extra), payload=_pickled(target))
    if isinstance(target, os.PathLike) or (isinstance(target, str) and os.path.isfile(target)):
        words = [os.fspath(target)]
    elif isinstance(target, str):
        words = _words(target, posix=os.name != "nt")
    elif isinstance(target, Sequence):
        words = [str(word) for word in target]
    else:
        raise UsageError(f"A target is a command line or a Job, not a {type(target).__name__}.")
    return parse_target([*words, *extra], settings)


@dataclass(frozen=True)
class Where:
    """The options that say where and how a target runs, as the user gave them."""

    gpu: str | Sequence[str] | None = None
    device: str | None = None
    memory: str | int | None = None
    values: str = "fast"
    weights: bool = True
    timeout: str | float = 600
    nproc: Counts = None
    nodes: int | str = 1
    ranks: Counts = None
    network: str | None = None

    def trials(self, target: Target) -> list[Trial]:
        """One for each GPU and each --nproc. Raises UsageError."""
        guard.layers()
        if self.gpu is not None and self.device is not None:
            raise UsageError("--gpu simulates and --device measures. Give one of them.")
        if self.values not in ("fast", "real"):
            raise UsageError(f"--values is fast or real, not {self.values!r}.")
        trial = Trial(
            parallel_target(target, self.nproc is not None),
            memory_bytes=self._memory(),
            values="real" if self.values == "real" else "fast",
            weights=self.weights,
            timeout=self._timeout(),
        )
        device = self._device() if self.gpu is None else None
        worlds = make_worlds(self.nproc, self.nodes, self.ranks, self.network, device is None)
        if device:
            return [replace(trial, device=device, world=world) for world in worlds]
        gpus = find_gpus(COMMON_GPUS if self.gpu is None else self.gpu)
        return [replace(trial, gpu=gpu, world=world) for gpu in gpus for world in worlds]

    def _device(self) -> str | None:
        if self.device is None:
            return local_accelerator()
        device = str(self.device).strip().lower()
        if not _DEVICE.fullmatch(device):
            raise UsageError(
                f"--device is cuda, cuda:N, mps, xpu or cpu, not {self.device!r}. "
                "To simulate a card, use --gpu."
            )
        return device

    def _memory(self) -> int | None:
        size = None if self.memory is None else parse_size(self.memory)
        if size is not None and size <= 0:
            raise UsageError("--memory must be more than zero, as in --memory 16GiB.")
        return size

    def _timeout(self) -> float:
        seconds = parse_duration(self.timeout)
        if not 0 < seconds < math.inf:
            raise UsageError("--timeout must be more than zero, as in --timeout 10m.")
        return seconds


def _words(line: str, posix: bool = True) -> list[str]:
    try:
        return shlex.split(line, posix=posix)
    except ValueError as error:
        raise UsageError(
            f"{line!r} cannot be split into words ({error}). Pass a list of words instead."
        ) from None


def _pickled(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f"The Job cannot be sent to a worker process ({error}). "
            "Let its functions build what they need, or put it in a file and pass file.py:name."
        ) from None
