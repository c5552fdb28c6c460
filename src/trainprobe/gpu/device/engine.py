"""Autograd and the compiler, as they must run on the virtual GPU."""

import functools
import sys
from typing import Any

import torch

from trainprobe.gpu.compiler import flex
from trainprobe.gpu.device import backend
from trainprobe.gpu.device.card import card


def install() -> None:
    _run_backward_in_place()
    _compile_nothing()
    flex.install()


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


def _compile_nothing() -> None:
    """Compiled kernels need a real GPU. The wrappers stay, since programs rely on their names."""
    compile_model = torch.compile

    @functools.wraps(compile_model)
    def compile_eagerly(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_eagerly, **options)
        if options.get("disable") or sys._getframe(1).f_globals.get("__name__") == flex.MODULE:
            return model  # flex_attention traces itself, which compiles nothing
        card.compiles = True
        if isinstance(model, torch.nn.Module):
            torch.compiler.set_stance("force_eager")
            _disclose()
            return compile_model(model, backend="eager")

        @functools.wraps(model)
        def run(*args: Any, **kwargs: Any) -> Any:
            _disclose()
            return model(*args, **kwargs)

        return run

    torch.compile = compile_eagerly


def _disclose() -> None:
    card.assume(
        "torch.compile was run eagerly. Compiled code usually needs less memory and time, but "
        "its autotuning and CUDA graphs can need more."
    )
