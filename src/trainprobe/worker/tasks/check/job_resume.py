"""The built-in loop with a checkpoint: trainprobe's own, or the Job's `save` and `load`."""

from collections.abc import Callable
from typing import Any

import torch

from trainprobe.records.check_trials import Resume
from trainprobe.worker.jobs.training import State, train_step
from trainprobe.worker.tasks.check.session import Session, random_state, set_random_state

_SAVED_AFTER = 2  # updates
_FILE = "job-checkpoint.pt"


def run(session: Session[Resume], state: State, on_save: Callable[[], None]) -> None:
    """Train until a listener ends the process."""
    job, kind, scratch = state.job, session.device.kind, session.channel.scratch
    path, position = str(scratch / _FILE), scratch / "job-position"
    if session.settings.role == "resumed":
        for _ in range(int(position.read_text())):  # batch(n) may be reading from a data set
            job.batch(state.flags.batch_size)
        if job.load:
            job.load(state, path)
        else:
            _restore(state, torch.load(path, map_location="cpu", weights_only=False), kind)
    else:
        batches = 0
        while state.updates < _SAVED_AFTER:
            train_step(state)
            batches += state.flags.accumulate
        position.write_text(str(batches))
        if job.save:
            job.save(state, path)
        else:
            torch.save(_checkpoint(state, kind), path)
        on_save()
    while True:
        train_step(state)


def _checkpoint(state: State, kind: str) -> dict[str, Any]:
    parts = {name: part.state_dict() for name, part in _parts(state).items()}
    return parts | {"updates": state.updates, "random": random_state(kind)}


def _restore(state: State, checkpoint: dict[str, Any], kind: str) -> None:
    for name, part in _parts(state).items():
        part.load_state_dict(checkpoint[name])
    state.updates = checkpoint["updates"]
    set_random_state(checkpoint["random"], kind)


def _parts(state: State) -> dict[str, Any]:
    return {"model": state.model, "optimizer": state.optimizer, "scaler": state.scaler}
