"""The process of one trial: protect the user's files, then hand over to the task."""

import contextlib
import importlib
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any, NoReturn

from trainprobe.records.record import Record
from trainprobe.records.trial import SHARED_FOLDER, Trial
from trainprobe.worker.channel import Channel, Request, notify
from trainprobe.worker.launch.sources import early_variables, starting_folder
from trainprobe.worker.protect import guard
from trainprobe.worker.protect.mounts import parse_mounts


def prepare(trial: Trial[Any]) -> None:
    from trainprobe.worker.devices import select  # imports torch

    select.prepare(trial)
    if trial.gpu is not None:  # or each trial would import them
        for name in ("devices.simulated", "tasks.simulating"):
            importlib.import_module(f"trainprobe.worker.{name}")


def main(path: str) -> NoReturn:
    """The entry of a process that was not forked, and so has its imports still to do."""
    run(pickle.loads(Path(path).read_bytes()), prepared=False)


def run(request: Request, prepared: bool) -> NoReturn:
    channel = Channel(request.mailbox, request.scratch)
    try:
        _enter(request)
        if not prepared:
            if request.trial.device not in (None, "cpu"):  # torch reads these as it is imported
                os.environ.update(early_variables(request.trial.target))
            prepare(request.trial)
        module, _, name = request.trial.task.entry.partition(":")
        task = getattr(importlib.import_module(module), name)
        sys.path += [entry for entry in request.path if entry not in sys.path]
        _reseed()
        mounts = parse_mounts(request.trial.options.mount, starting_folder(request.trial.target))
        shared = request.mailbox.with_name("shared")
        shared.mkdir(exist_ok=True)
        os.environ[SHARED_FOLDER] = str(shared)
        channel.protected(guard.activate(request.scratch, keep=[shared], mounts=mounts))
        notify("started", os.getpid())
        record = task(request.trial, channel)
        if not isinstance(record, Record):
            raise TypeError(f"{request.trial.task.entry} returned no record")
    except BaseException as error:
        channel.fail(error)
    channel.finish(record)


def _enter(request: Request) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # if memory runs out, Linux should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(request.cwd)
    for name, value in {**request.environment, **request.trial.environment}.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    importlib.invalidate_caches()


def _reseed() -> None:
    """A fork copies the server's generators, but a program that sets no seed expects new ones."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
