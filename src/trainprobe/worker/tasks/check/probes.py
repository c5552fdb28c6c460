"""Training steps of a token model at a short length and at its longest."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprobe.records.checks import Probe
from trainprobe.worker.jobs.training import compute_loss, make_batch
from trainprobe.worker.nesting import tensors
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.axes import LONGEST_TRIED, Axis, Inputs, holds_tokens
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.subjects import Call
from trainprobe.worker.tasks.check.values import brief, finite_or_none, shape_text

SHORT = 32
_LONG = 512  # for a model that is not known to have a limit
_QUICK_SECONDS = 1.0  # steps quicker than this are measured three times, and others once


class Prober:
    def __init__(self, session: Session[Any], model: nn.Module, call: Call) -> None:
        self.diverged = ""
        self._session = session
        self._model = model
        state = session.state
        # A Job's loss takes a whole batch. A script's is out of reach unless the model returns it.
        self._call = Call((make_batch(state),), {}, ("batch",), call.autocast) if state else call
        own = {id(weight) for weight in model.parameters()}
        self._optimizers = [
            each
            for each in census.instances(Optimizer)
            if "param_groups" in vars(each) and own & set(map(id, weights_of(each)))
        ]

    def probes(self, longest: int | None) -> Iterator[Probe]:
        inputs = self._call.tensors()
        trained = next((t.shape[1] for t in inputs.values() if holds_tokens(t)), None)
        if trained is None:
            return
        places = [
            (name, dim)
            for name, tensor in inputs.items()
            for dim in range(1, tensor.dim())
            if tensor.shape[dim] == trained and (dim == 1 or "mask" in name)
        ]
        axis = Axis("length", tuple(places), promised=False)
        top = min(longest or trained, LONGEST_TRIED)
        short = SHORT if top > SHORT else max(top // 2, 1)
        first = self._probe("short", axis.resized(inputs, short))
        if first.error and not longest:  # columns of categories, not a sequence
            return
        yield first
        top = top if longest else max(top, _LONG)
        case, long = "maximum length" if top == longest else "long", axis.resized(inputs, top)
        if 2 * (first.step_seconds or 0) * top / short > self._session.trial.timeout / 2:
            yield Probe(case, shape_text(long), error="It would take too long. Raise --timeout.")
        elif not (second := self._probe(case, long)).error or longest:
            yield second

    def _probe(self, case: str, inputs: Inputs) -> Probe:
        probe, call = Probe(case, shape_text(inputs)), self._call.with_tensors(inputs)
        self._session.channel.progress(f"probing {probe.shape}")
        self._session.peak_bytes()
        try:
            probe.warmup_seconds, loss = self._timed(lambda: self._step(call))
            repeats = 3 if probe.warmup_seconds < _QUICK_SECONDS else 1
            times = [self._timed(lambda: self._step(call))[0] for _ in range(repeats)]
        except Exception as error:
            probe.error = brief(error)
            return probe
        probe.step_seconds, probe.peak_bytes = statistics.median(times), self._session.peak_bytes()
        probe.loss = None if loss is None else finite_or_none(loss)
        if loss is not None and not math.isfinite(loss) and case == "maximum length":
            self.diverged = f"At the shape {probe.shape}, the loss is {loss}."
        return probe

    def _timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self._session.device.synchronize()
        began = time.perf_counter()
        result = work()
        self._session.device.synchronize()
        return time.perf_counter() - began, result

    def _step(self, call: Call) -> float | None:
        self._model.zero_grad()
        with torch.enable_grad(), call.precision(self._session.device.kind):
            if self._session.state:
                outputs = {"loss": compute_loss(self._session.state, call.args[0])}
            else:
                outputs = {n: t for n, t in tensors(call(self._model)).items() if t.requires_grad}
            loss = next((tensor for tensor in outputs.values() if tensor.numel() == 1), None)
            means = [tensor.float().mean() for tensor in outputs.values()]
            torch.autograd.backward(means if loss is None else loss)
        # The rate is no part of the time, and a step on a stand-in loss must not harm the next.
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] and group["lr"] * 0
            optimizer.step()
        return None if loss is None else loss.item()
