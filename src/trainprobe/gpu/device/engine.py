"""Autograd and the compiler, as they must run on the virtual GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.gpu.compiler import install as compiler
from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card


def install() -> None:
    run = torch.autograd.graph._engine_run_backward
    torch.autograd._engine_run_backward = functools.partial(_in_place, run)
    compiler.install()


def _in_place(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One thread keeps allocations in a repeatable order, and lets errors reach the program."""
    before, card.thread.in_backward = card.thread.in_backward, True
    had_threads = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(False)
    try:
        return run(*args, **kwargs)
    except Exception:
        if not backend.interrupted:
            raise
    finally:
        card.thread.in_backward = before
        torch._C._set_multithreading_enabled(had_threads)
    raise backend.interrupted.pop()


# The engine itself, past whatever has been wrapped around torch's entry to it.
run_backward = functools.partial(_in_place, torch.autograd.Variable._execution_engine.run_backward)
