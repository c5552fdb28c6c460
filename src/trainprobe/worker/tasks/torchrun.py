"""The task that starts real ranks through torchrun, and gathers their records."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import psutil
import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

from trainprobe.errors import UsageError
from trainprobe.records.record import Ending, Record
from trainprobe.records.trial import Launch, Trial
from trainprobe.worker import endings
from trainprobe.worker.channel import STACK_SIGNAL, Channel, Mailbox
from trainprobe.worker.processes import python_command

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.5  # for the other ranks to say what happened to them
# What a rank raises when it is another that has gone.
_ECHOES = ("Connection closed", "Connection reset", "Broken pipe", "remote process exited")


@dataclass
class _Rank:
    number: int
    mailbox: Mailbox
    status: int | None = None  # if it died

    def pid(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int((self.mailbox.folder / "pid").read_text())
        return None

    def ended_at(self) -> float:
        return (self.mailbox.folder / "record").stat().st_mtime


def launch(trial: Trial[Launch], channel: Channel) -> NoReturn:
    order = trial.task
    world = order.trial.world
    assert world is not None
    _check_devices(trial.device or "", world.nproc)
    folder = Path(tempfile.mkdtemp(prefix="ranks-", dir=channel.scratch))
    (folder / "trial").write_bytes(pickle.dumps((order.trial, channel.scratch, sys.path)))
    first = order.node * world.nproc
    ranks = [_Rank(n, Mailbox(folder / str(n))) for n in range(first, first + world.nproc)]
    for rank in ranks:
        rank.mailbox.folder.mkdir()
    is_over = threading.Event()
    watch = threading.Thread(target=_watch, args=(ranks, order.trial.timeout, is_over, channel))
    watch.daemon = True
    watch.start()
    arguments = [f"--nproc-per-node={world.nproc}", *_meeting(world.nodes, order.node)]
    command = python_command("trainprobe.worker.tasks.rank", str(folder))
    try:
        run.main([*arguments, f"--log-dir={folder}", "--no-python", *command])
    except ChildFailedError as error:
        for rank in ranks:
            failure = error.failures.get(rank.number)
            if failure and failure.exitcode != -signal.SIGTERM:  # that one is torchrun's doing
                rank.status = failure.exitcode
    is_over.set()
    watch.join()
    raise AssertionError("the watch ends the process")


def _check_devices(device: str, count: int) -> None:
    kind = device.partition(":")[0]
    if not torch.distributed.is_available() or kind not in ("cpu", "cuda"):
        raise UsageError("Real ranks need cuda or cpu, and a torch with torch.distributed.")
    if kind == "cuda" and (found := torch.cuda.device_count()) < count:
        raise UsageError(f"--nproc {count} needs as many GPUs, and there are {found}. Use --gpu.")


def _meeting(nodes: int, node: int) -> list[str]:
    """Where the ranks find each other. On one machine, nothing listens beyond it."""
    if nodes > 1:
        address, port = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT", "29500")
        where = [f"--master-addr={address}", f"--master-port={port}"]
        return [f"--nnodes={nodes}", f"--node-rank={node}", *where]
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = functools.partial(torch.distributed.TCPStore, master_listen_fd=listener.detach())
    static_tcp_rendezvous.TCPStore = store  # type: ignore[misc, assignment]
    return [f"--master-addr={_LOOPBACK}", f"--local-addr={_LOOPBACK}", f"--master-port={port}"]


def _watch(ranks: list[_Rank], timeout: float, is_over: threading.Event, channel: Channel) -> None:
    """Finish once all have, or one has failed or hung. What is left running is then killed."""
    deadline = float("inf")
    hung = False
    while not is_over.wait(_POLL_SECONDS):
        for text in ranks[0].mailbox.new_progress():
            channel.progress(text)
        sent = [rank.mailbox.record() for rank in ranks]
        if all(sent):
            break
        if any(record and record.ending != "finished" for record in sent):
            is_over.wait(_GRACE_SECONDS)
            break
        if any(rank.pid() for rank in ranks):  # imports are not counted
            deadline = min(deadline, time.monotonic() + timeout)
        if hung := time.monotonic() > deadline:
            break
    records = _after_hang(ranks, timeout) if hung else _gather(ranks)
    usage = next((record for record in records.values() if record.ending == "usage"), None)
    channel.finish(usage or Record(findings=records))


def _gather(ranks: list[_Rank]) -> dict[int, Record]:
    """Those that another rank took down with it get its ending, and keep their own figures."""
    records: dict[int, Record] = {}
    causes = []
    for rank in ranks:
        if record := rank.mailbox.record():
            records[rank.number] = record
            if record.ending != "finished":
                is_echo = any(sign in record.detail for sign in _ECHOES)
                causes.append((is_echo, record.ending != "oom", rank.ended_at(), rank.number))
        elif rank.status is not None or not _is_running(rank):
            death = endings.died(rank.status or 0, rank.mailbox.stack())
            records[rank.number] = _ended(rank, death)
            causes.append((rank.status is None, True, 0.0, rank.number))
    if not causes:
        return records
    first = min(causes)[-1]
    cause = records[first]
    if cause.ending not in ("stopped", "usage"):
        cause.detail = f"Rank {first} failed, which ended them all. {cause.detail}"
    ending: Ending = "stopped" if cause.ending == "stopped" else "killed"
    ordered = {first: cause}
    for rank in ranks:
        own = records.get(rank.number) or rank.mailbox.partial()
        if rank.number not in records or own.ending not in ("finished", "stopped", "oom"):
            own = replace(own, ending=ending, detail=cause.detail, traceback="")
        ordered.setdefault(rank.number, own)
    return ordered


def _is_running(rank: _Rank) -> bool:
    pid = rank.pid()
    return pid is not None and psutil.pid_exists(pid)


def _after_hang(ranks: list[_Rank], timeout: float) -> dict[int, Record]:
    running = [rank for rank in ranks if not rank.mailbox.record()]
    for rank in running:
        if STACK_SIGNAL is not None and (pid := rank.pid()):
            with contextlib.suppress(OSError):
                os.kill(pid, STACK_SIGNAL)
    time.sleep(0.5)
    places: dict[str, list[str]] = {}
    for rank in ranks:
        place = endings.read_dump(rank.mailbox.stack())[0].lstrip(", ") or "still running"
        places.setdefault(place if rank in running else "finished", []).append(str(rank.number))
    where = "; ".join(f"rank {', '.join(numbers)}: {place}" for place, numbers in places.items())
    detail = (
        f"The ranks were ended after {timeout:g} s ({where}). Ranks at different lines have "
        "probably deadlocked. If they need longer, raise --timeout."
    )
    stacks = {rank.number: endings.read_dump(rank.mailbox.stack())[1] for rank in ranks}
    return {r.number: _ended(r, endings.Cause("timeout", detail, stacks[r.number])) for r in ranks}


def _ended(rank: _Rank, cause: endings.Cause) -> Record:
    known = rank.mailbox.record() or rank.mailbox.partial()
    return replace(known, ending=cause.ending, detail=cause.detail, traceback=cause.traceback)
