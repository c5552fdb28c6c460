"""Runs a function in a copy of this process, which leaves the program's own state as it is."""

import gc
import multiprocessing
import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch

from trainprobe.errors import Bug
from trainprobe.worker.processes import kill_descendants

T = TypeVar("T")


def apart(function: Callable[[], T], seconds: float) -> T | None:
    """None if it has not answered in that time, or has died."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        _answer(function, theirs)
    theirs.close()
    try:
        answer = pickle.loads(ours.recv_bytes()) if ours.poll(min(seconds, 1e6)) else None
    except EOFError:
        answer = None
    finally:
        ours.close()
        child = psutil.Process(pid)
        child.suspend()  # or it would report the death of its workers
        kill_descendants(child)
        child.kill()
        os.waitpid(pid, 0)
    if isinstance(answer, Bug):
        raise answer
    return answer


def _answer(function: Callable[[], Any], pipe: Any) -> None:
    try:
        gc.freeze()  # collecting would copy every page of the parent's objects
        torch.set_num_threads(1)  # the parent's threads are not here
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        pipe.send_bytes(pickle.dumps(function()))
    except Exception as error:
        pipe.send_bytes(pickle.dumps(Bug(f"reading the data failed: {error!r}")))
    finally:
        os._exit(0)
