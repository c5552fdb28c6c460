"""Keeps trainprobe's own code away from the real Dynamo, on real devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import counters

# None unless Dynamo would compile the next function that this thread calls.
watcher: Callable[[], Any] = eval_frame.get_eval_frame_callback


def leave_uncompiled(function: Callable[..., Any]) -> None:
    """Dynamo may still inline it, and compile what it calls."""
    skip_code(function.__code__)


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def has_compiled() -> bool:
    return bool(counters["stats"]["unique_graphs"])
