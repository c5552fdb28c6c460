"""Autograd and the compiler, as they must run on the virtual GPU."""

from typing import Any

import torch

from trainprobe.gpu.compiler import install as compiler
from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card


def install() -> None:
    _run_backward_in_place()
    compiler.install()


def _run_backward_in_place() -> None:
    """One thread keeps allocations in a repeatable order, and lets errors reach the program."""
    run = torch.autograd.graph._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        before, card.thread.in_backward = card.thread.in_backward, True
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except Exception:
            if not backend.interrupted:
                raise
        finally:
            card.thread.in_backward = before
        raise backend.interrupted.pop()

    torch.autograd._engine_run_backward = run_backward
