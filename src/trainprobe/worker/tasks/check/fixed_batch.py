"""The last test of `learning`: train on one batch, and see whether the loss falls."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from trainprobe.records.checks import Check
from trainprobe.records.wording import count
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check.histories import Histories
from trainprobe.worker.tasks.check.session import seed_all
from trainprobe.worker.tasks.check.tape import Tape
from trainprobe.worker.tasks.check.values import brief, flaw

SECONDS = 2.0
SLOWEST_STEP = 2.5  # seconds
_FEWEST, _MOST = 2, 30  # steps
_CLEAR_FALL = 0.5  # of the loss, after which more steps would add nothing
_NOISE = 1e-5
_DIVERGED = 5.0  # times the first loss
_CONVINCING = 20  # updates
_FP16_SCALE = 1024.0
_CHEAP_RATE = 1e-3  # of Adam, for a program that updates by hand


def train_on_one_batch(
    tape: Tape, histories: Histories, watched: list[float], seconds: float
) -> tuple[Check, list[float]]:
    """`watched` are the losses of the program's own steps. The weights are put back afterwards."""
    if not tape.is_whole:
        return Check(
            "learning", "skip", "Its loss cannot be computed again, to train on one batch."
        ), []
    weights = [history.weight for history in histories.all.values() if history.reached]
    optimizers = tape.optimizers or [torch.optim.Adam(weights, _CHEAP_RATE)] * bool(weights)
    try:
        with _restoring(histories):
            losses = _train(tape, optimizers, histories, 1.0, seconds)
        gentler: list[float] = []
        if not _falls(losses):
            with _restoring(histories):
                gentler = _train(tape, optimizers, histories, 0.1, seconds)
    except Exception as error:
        return Check("learning", "skip", f"Training on one batch raised {brief(error)}."), []
    return _judge(losses, gentler, watched, len(histories.optimizers) == 1), losses


def _judge(losses: list[float], gentler: list[float], watched: list[float], alone: bool) -> Check:
    if alone and _diverges(watched):
        rose = f"The loss rose from {watched[0]:.4g} to {watched[-1]:.4g}"
        rose += f" in {count(len(watched), 'update')}"
        if _climbs(losses) and _climbs(gentler):
            return Check(
                "learning",
                "fail",
                f"{rose}, and it rises on one fixed batch too, even at a tenth of the rate. Lower "
                "the learning rate, and look at the sign of the loss and at the optimizer.",
            )
        if not _falls(losses):
            return Check("learning", "skip", f"{rose}. The learning rate may be too high.")
    for tried, rate in ((losses, ""), (gentler, ", at a tenth of the rate")):
        if _falls(tried):
            steps = count(tried.index(min(tried)), "step")
            fell = f"fell from {tried[0]:.5g} to {min(tried):.5g} in {steps}{rate}"
            return Check("learning", "pass", f"On one fixed batch the loss {fell}.")
    steps = count(max(len(losses) - 1, 0), "step")
    return Check(
        "learning",
        "skip",
        f"On one fixed batch the loss did not fall in {steps}, which proves nothing.",
    )


def _train(
    tape: Tape, optimizers: list[Optimizer], histories: Histories, factor: float, seconds: float
) -> list[float]:
    """At the highest rate that the program was seen to use, since its last may be 0."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        history = histories.all.get(id(group["params"][0])) if group["params"] else None
        if history and history.group and group.get("lr") is not None:
            group["lr"] = factor * max(history.group.rates)
    weights = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
    scale, began = _FP16_SCALE if tape.is_fp16 else 1.0, time.perf_counter()

    def closure() -> torch.Tensor:
        for weight in weights:
            weight.grad = None
        seed_all(0)  # the same dropout each time, so that any change is learning
        with torch.enable_grad():
            loss = tape.loss()
            (loss * scale).backward()
        for gradient in (weight.grad for weight in weights if scale != 1):
            if gradient is not None:
                gradient.zero_() if flaw(gradient) else gradient.div_(scale)
        return loss.detach()

    losses = [float(closure())]
    while math.isfinite(losses[-1]) and len(losses) <= _MOST:
        is_clear = losses[-1] < losses[0] - _CLEAR_FALL * abs(losses[0])
        if len(losses) > _FEWEST and (is_clear or time.perf_counter() - began > seconds):
            break
        for optimizer in optimizers:
            given: list[Any] = [closure] if isinstance(optimizer, torch.optim.LBFGS) else []
            optimizer.step(*given)
        losses.append(float(closure()))
    return [loss for loss in losses if math.isfinite(loss)]


@contextmanager
def _restoring(histories: Histories) -> Iterator[None]:
    weights = [h.weight for h in histories.all.values() if h.weight.requires_grad]
    buffers = [buffer for owner in histories.owners.values() for buffer in owner.buffers()]
    tensors = [tensor for tensor in (*weights, *buffers) if not torch.nn.parameter.is_lazy(tensor)]
    before = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for tensor, values in zip(tensors, before, strict=True):
            if not torch.equal(tensor.cpu(), values):  # an expanded buffer cannot be written
                tensor.detach().copy_(values)


def _falls(losses: list[float]) -> bool:
    return len(losses) > 1 and min(losses) < losses[0] - _NOISE * abs(losses[0])


def _climbs(losses: list[float]) -> bool:
    return len(losses) > _FEWEST and not _falls(losses) and losses[-1] > losses[0]


def _diverges(losses: list[float]) -> bool:
    if len(losses) < _CONVINCING or losses[0] <= 0:
        return False
    return statistics.median(losses[-len(losses) // 4 :]) > _DIVERGED * losses[0]
