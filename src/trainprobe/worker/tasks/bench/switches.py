"""Turning a mode's global switches on, and putting every one of them back."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch

from trainprobe.records.modes import Mode

T = TypeVar("T")


@contextmanager
def switched_on(mode: Mode) -> Iterator[None]:
    """torch has two interfaces to TF32 and raises when they disagree, so both are set."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    tf32 = [
        (backends.cuda.matmul, mode.matmul_tf32),
        *((part, mode.cudnn_tf32) for part in (cudnn.conv, cudnn.rnn)),
        *((part, False) for part in (onednn.matmul, onednn.conv, onednn.rnn)),
    ]
    with ExitStack() as undo:
        for part, _ in tf32:  # restored last, since the older setters write to them too
            undo.callback(setattr, part, "fp32_precision", part.fp32_precision)
        matmul, convolutions = _older_settings()
        undo.callback(torch.set_float32_matmul_precision, matmul)
        undo.callback(setattr, cudnn, "allow_tf32", convolutions)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        backends.cuda.matmul.allow_tf32 = mode.matmul_tf32
        cudnn.allow_tf32, cudnn.benchmark = mode.cudnn_tf32, mode.autotune
        for part, allowed in tf32:
            part.fp32_precision = "tf32" if allowed else "ieee"
        if mode.threads not in (None, torch.get_num_threads()):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(mode.threads or 1)
        yield


def _older_settings() -> tuple[str, bool]:
    """They cannot be read in a program that uses the newer interface, and so has left them be."""
    matmul, convolutions = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = torch.backends.cudnn.allow_tf32
    return matmul, convolutions


class Lane:
    """Runs work in one mode, apart from what other modes have chosen.

    torch caches cuDNN's plans by shape, dtype, layout and TF32, but not by whether they were
    autotuned, so the first mode to meet a convolution would choose for all. The cache is per
    thread (Conv_v8.cpp). With `own_thread`, forward and backward passes get one to themselves.
    """

    def __init__(self, mode: Mode, own_thread: bool) -> None:
        self._mode = mode
        self._thread = ThreadPoolExecutor(1) if own_thread else None

    def run(self, work: Callable[[], T]) -> T:
        if self._thread is None:
            return self._run(work)
        return self._thread.submit(self._run, work).result()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()

    def _run(self, work: Callable[[], T]) -> T:
        with (
            switched_on(self._mode),
            torch.enable_grad(),  # a script may have turned it off for good
            torch.autograd.set_multithreading_enabled(False),
        ):
            return work()
