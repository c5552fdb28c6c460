"""The task behind fit, batch and plan: run the target and record what it does on the device."""

import math
import platform
import sys
import threading
from dataclasses import replace
from typing import NoReturn

import torch

from trainprobe.records.record import Record
from trainprobe.records.trial import Pace, TimingOptions, Trial
from trainprobe.worker.changes import shared_maps, weights
from trainprobe.worker.channel import Channel
from trainprobe.worker.devices.select import open_device
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.launch.blame import causes
from trainprobe.worker.launch.ranks import spawn_in_place
from trainprobe.worker.launch.run import Outcome, launch_assumptions, run_target
from trainprobe.worker.observe import current
from trainprobe.worker.observe.host import Host
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace import branches, counters, frameworks, loaders
from trainprobe.worker.pace.rewrite import pace_loops
from trainprobe.worker.processes import cores

_KEPT_UPDATES = 64
_LIMITS_IN_TIMEOUT = 4
_REPORTING_SECONDS = 1.0
_LIBRARIES = ("torchvision", "transformers", "timm", "peft", "accelerate", "lightning")


def observe(trial: Trial, channel: Channel) -> Record:
    watcher = start_watching(trial, channel)
    outcome = run_target(trial.target, transform=pace_loops, device=watcher.device.kind)
    return conclude(trial, watcher, _ending(outcome, watcher), outcome.error)


def start_watching(trial: Trial, channel: Channel, counts_memory: bool = True) -> Watcher:
    timing = trial.task.timing or TimingOptions(0)
    device = open_device(trial, track=counts_memory and not timing.step_seconds)
    watcher = Watcher(Hooks(channel.fail, threads=True), device, _pace(trial), timing)
    watcher.say, watcher.activity.cores = channel.progress, cores()
    watcher.on_first_model = _reached_its_model
    watcher.ranks = watcher.activity.replicas = trial.world.size if trial.world else 1
    if trial.world is not None and trial.device is not None:
        _watch_real_rank(trial, watcher, channel)
    if trial.world is not None or trial.gpu is not None:
        spawn_in_place(trial.world)

    def stop(reason: str) -> NoReturn:
        watcher.activity.stopped_at = watcher.places.site()
        channel.finish(conclude(trial, watcher, Record("stopped", reason), None))

    watcher.pacer.stop = stop
    watcher.places.stacks = trial.stacks
    current.set_watcher(watcher)
    watcher.install()
    host = Host(watcher, channel.scratch, trial)
    host.install()
    watcher.host_use = host.use
    loaders.install(watcher)
    for change in dict.fromkeys(trial.changes):
        change.install(watcher)
    frameworks.install()
    if trial.pace.is_guide:
        shared_maps.install(watcher.activity)
    if not trial.weights:
        weights.skip_pretrained(channel.scratch)
    if trial.gpu is not None:
        from trainprobe.worker.tasks import simulating  # which needs the virtual GPU

        simulating.install(trial, watcher, channel)
    _report_before_timeout(trial, watcher, channel)
    return watcher


def _reached_its_model() -> None:
    branches.begin()
    counters.begin()


def _pace(trial: Trial) -> Pace:
    """Thinning must be over well before --timeout."""
    pace = trial.pace
    if trial.options.thorough and pace.effort >= 1:
        return replace(pace, effort=math.inf)
    return replace(pace, seconds=min(pace.seconds, trial.timeout / _LIMITS_IN_TIMEOUT))


def _report_before_timeout(trial: Trial, watcher: Watcher, channel: Channel) -> None:
    """The supervisor will kill the process, wherever it is stuck. Leave what has been seen."""

    def report() -> None:
        sys.setswitchinterval(60)  # the program must not move on while its record is made
        channel.partial(conclude(trial, watcher, Record(), None))
        sys.setswitchinterval(0.005)
        watcher.hooks.remove()

    timer = threading.Timer(trial.timeout - min(trial.timeout / 10, _REPORTING_SECONDS), report)
    timer.daemon = True
    timer.start()


def _watch_real_rank(trial: Trial, watcher: Watcher, channel: Channel) -> None:
    """Another rank may end this one at any moment, so it leaves its figures as it goes."""

    def say(text: str) -> None:
        channel.progress(text)
        if watcher.activity.updates <= _KEPT_UPDATES:
            activity = replace(watcher.activity, warnings=list(watcher.activity.warnings))
            assumptions = watcher.device.describe(activity)
            channel.partial(Record(findings=activity, assumptions=assumptions))

    watcher.pacer.lockstep, watcher.say = True, say


def conclude(trial: Trial, watcher: Watcher, record: Record, error: BaseException | None) -> Record:
    activity = record.findings = watcher.finish(record.ending == "finished")
    activity.branches = list(branches.never_taken(watcher.replays))
    current.set_watcher(None)
    activity.versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            activity.versions[name] = str(version)
    record.assumptions = [*launch_assumptions(trial.target), *watcher.device.describe(activity)]
    record.assumptions += [] if trial.weights else [weights.ASSUMPTION]
    if (
        record.ending != "oom"
        and not record.is_our_bug
        and (objection := watcher.device.objection(error))
    ):
        record.ending, record.detail = "unsupported", objection
    return record


def _ending(outcome: Outcome, watcher: Watcher) -> Record:
    record = outcome.record()
    # The OOM that ended the program may be wrapped in another error, or in an exit.
    if error := next(filter(watcher.device.is_oom, causes(outcome.error)), None):
        record.ending = "oom"
        watcher.note_fatal(error)
    return record
