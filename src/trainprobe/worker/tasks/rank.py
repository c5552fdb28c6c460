"""One real rank, as torchrun starts it. It inherits the launcher's protection of files."""

import functools
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from trainprobe.worker import child
from trainprobe.worker.channel import Channel
from trainprobe.worker.tasks.observe import observe


def main(folder: str) -> NoReturn:
    trial, scratch, path = pickle.loads(Path(folder, "trial").read_bytes())
    rank = int(os.environ["RANK"])
    trial = replace(trial, world=replace(trial.world, rank=rank))
    mailbox = Path(folder, str(rank))
    channel = Channel(mailbox, scratch)
    try:
        sys.path += [entry for entry in path if entry not in sys.path]
        child.prepare(trial)
        _meet_at_torchruns_store()
        (mailbox / "pid").write_text(str(os.getpid()))
        record = observe(trial, channel)
    except BaseException as error:
        channel.fail(error)
    channel.finish(record)


def _meet_at_torchruns_store() -> None:
    """A program that starts its own ranks names an address of its own, where nothing listens."""
    c10d: Any = dist.distributed_c10d
    meet = c10d.rendezvous
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    known = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    @functools.wraps(meet)
    def rendezvous(url: str, rank: int = -1, size: int = -1, **options: Any) -> Any:
        return meet(address, *(known if min(rank, size) < 0 else (rank, size)), **options)

    c10d.rendezvous = rendezvous
