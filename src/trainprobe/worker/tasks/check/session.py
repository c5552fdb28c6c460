"""What every trial of `check` starts with: a device, a seed, and the events of the program."""

import importlib.util
import random
import sys
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch

from trainprobe.records.activity import Activity
from trainprobe.records.check_trials import CheckTask
from trainprobe.records.record import Record
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.devices.select import open_device
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.jobs.flags import parse_flags
from trainprobe.worker.jobs.loading import load_job
from trainprobe.worker.jobs.training import State, build_state, train_step
from trainprobe.worker.launch.run import launch_assumptions, run_target

Settings = TypeVar("Settings", bound=CheckTask[Any], covariant=True)


class Session(Generic[Settings]):
    def __init__(self, trial: Trial[Settings], channel: Channel) -> None:
        self.trial = trial
        self.settings = trial.task
        self.channel = channel
        self.device = open_device(trial, track=False)
        self.hooks = Hooks(channel.fail)
        self.state: State | None = None  # of a Job
        if trial.gpu is not None:
            from trainprobe.gpu.device.card import card

            card.own_generator = True  # or forgetting the GPU's random state would go unnoticed
        # Compiled code would swallow the hooks.
        torch.compiler.set_stance("force_eager")
        seed_all(self.settings.seed)

    def run(self, *listeners: Listener, loop: Callable[[State], None] | None = None) -> Record[Any]:
        """Run the program until it ends, or a listener calls `finish`. A Job runs in `loop`."""

        def job_main(target: Target, device: str) -> None:
            flags = parse_flags(target.args, target.name)
            self.state = build_state(load_job(target, flags), flags, device)
            (loop or _train_on)(self.state)

        self.hooks.listen(*listeners)
        self.hooks.install()
        outcome = run_target(self.trial.target, device=self.device.kind, job_main=job_main)
        self._error = outcome.error  # its frames keep the program's last values alive
        record = outcome.record()
        if outcome.error is not None and (objection := self.device.objection(outcome.error)):
            record.ending, record.detail = "unsupported", objection
        return record

    def finish(self, findings: Any, record: Record[Any] | None = None) -> NoReturn:
        self.channel.finish(self._filled(record or Record("stopped"), findings))

    def leave(self, findings: Any) -> None:
        """Keep these findings, in case what follows kills the process or takes too long."""
        self.channel.partial(self._filled(Record(), findings))

    def device_name(self) -> str:
        activity = Activity()
        self.device.describe(activity)
        return activity.device

    def peak_bytes(self) -> int:
        """The most allocated since the last call; on the CPU, the process's largest size."""
        reading = self.device.read()
        return reading.peak_allocated + reading.outside * (self.device.kind == "cpu")

    def _filled(self, record: Record[Any], findings: Any) -> Record[Any]:
        record.findings, record.assumptions = findings, launch_assumptions(self.trial.target)
        return record


def _train_on(state: State) -> None:
    while True:
        train_step(state)


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").seed(seed)


def random_state(kind: str) -> dict[str, Any]:
    """The global generators, by the names that a report gives them."""
    found: dict[str, Any] = {"torch": torch.get_rng_state(), "Python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        found["NumPy"] = (name, keys.tolist(), *rest)
    if kind != "cpu":
        found[kind] = getattr(torch, kind).get_rng_state()
    return found


def set_random_state(found: dict[str, Any], kind: str) -> None:
    torch.set_rng_state(found["torch"])
    random.setstate(found["Python"])
    if "NumPy" in found:
        importlib.import_module("numpy.random").set_state(found["NumPy"])
    if kind != "cpu":
        getattr(torch, kind).set_rng_state(found[kind])
