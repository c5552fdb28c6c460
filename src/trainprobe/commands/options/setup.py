"""What every question starts from: the target and where to run it, checked before any work."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

import cloudpickle

from trainprobe.commands.options.worlds import launched_counts, make_worlds, parallel_target
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpus, usable_bytes, with_count
from trainprobe.gpu.catalogue.local import local_accelerator, local_count
from trainprobe.job import Job
from trainprobe.records.gpu import Gpu
from trainprobe.records.options import Options, Settings
from trainprobe.records.trial import Target, Trial
from trainprobe.records.world import World
from trainprobe.runner.environment import listed_cards, passed_on
from trainprobe.runner.targets import parse_target
from trainprobe.worker.launch.sources import starting_folder
from trainprobe.worker.protect import guard
from trainprobe.worker.protect.mounts import parse_mounts

TargetLike = str | os.PathLike[str] | Sequence[str] | Job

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


class Where(Options):
    """The shared options, which say where and how a target runs."""

    def trials(self, target: Target) -> list[Trial]:
        """One for each GPU and each --nproc. Raises UsageError."""
        guard.layers()
        parse_mounts(self.mount, starting_folder(target))
        trial = Trial(
            target,
            memory_bytes=self.memory_bytes,
            values="real" if self.values == "real" else "fast",
            weights=self.weights,
            timeout=self.timeout_seconds,
            environment=passed_on(target.environment),
            # These two may hold any of the caller's objects, and the trial has their meaning.
            options=replace(Options(**vars(self)), gpu=None, set=()),
        )
        if device := self._device() if self.gpu is None else None:
            return self._in_worlds(replace(trial, device=device))
        gpus = find_gpus(COMMON_GPUS if self.gpu is None else self.gpu)
        return [each for gpu in gpus for each in self._in_worlds(_on_card(trial, gpu))]

    def _in_worlds(self, trial: Trial) -> list[Trial]:
        launcher = trial.target.launcher
        cards = trial.gpu.count if trial.gpu else 1
        if launcher and not launcher.nproc and trial.device == "cuda":
            cards = local_count()
        cards = listed_cards(trial.target.environment) or cards
        nproc, nodes = launched_counts(launcher, self.nproc, self.nodes, cards)
        if nproc is not None and trial.disguise == "mps":
            raise UsageError("A Mac has one GPU, and no ranks. Leave out --nproc or the launcher.")
        target = parallel_target(trial.target, nproc is not None)
        worlds = make_worlds(nproc, nodes, self.ranks, self.network, trial.device is None)
        return [_as_rank(replace(trial, target=target), world) for world in worlds]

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


class Alone(Where):
    """For the commands that run one process. Under a launcher, that is the only rank."""

    def _in_worlds(self, trial: Trial) -> list[Trial]:
        launcher = trial.target.launcher
        if launcher is None or not (launcher.ranked or (launcher.nproc or 1) > 1):
            return [replace(trial, target=parallel_target(trial.target, False))]
        variables = {**trial.environment, **World().environment(), "MASTER_PORT": "0"}
        return [replace(trial, environment=variables)]


def _on_card(trial: Trial, gpu: Gpu) -> Trial:
    memory = trial.memory_bytes and usable_bytes(gpu, trial.memory_bytes)
    disguise = "mps" if gpu.platform == "mps" else "cuda"
    gpu = with_count(gpu, min(listed_cards(trial.target.environment) or gpu.count, gpu.count))
    return replace(trial, gpu=gpu, memory_bytes=memory, disguise=disguise)


def _as_rank(trial: Trial, world: World | None) -> Trial:
    """Each rank has one of the machine's cards."""
    if world is None or trial.gpu is None or trial.gpu.count == 1:
        return replace(trial, world=world)
    if world.nproc > trial.gpu.count:
        raise UsageError(f"{world.nproc} ranks need as many cards, and {trial.gpu.name} has fewer.")
    return replace(trial, gpu=with_count(trial.gpu, 1), world=world)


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
