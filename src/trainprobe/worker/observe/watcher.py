"""Follows a program through its phases, and counts its steps."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainprobe.records.activity import Activity, Failure, Loop, Phase, Reading
from trainprobe.worker.devices.base import Device
from trainprobe.worker.observe.gauge import Gauge
from trainprobe.worker.observe.models import Models
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.observe.places import Places
from trainprobe.worker.observe.sharding import tensor_parallel_size
from trainprobe.worker.pace.batches import first_tensor, tensor_bytes
from trainprobe.worker.pace.pacer import UPDATES, Pacer, Pass

_FRUITLESS_FAILURES = 64
_ELSEWHERE_SECONDS = 5.0
_TYPICAL_CAPACITY = 8 << 30


class Watcher:
    def __init__(
        self, device: Device, shorten: bool, capacity: int | None, say: Callable[[str], None]
    ) -> None:
        self.activity = Activity()
        self.device = device
        self.say = say
        self.ranks = 1
        self.places = Places()
        self.models = Models(device)
        self.gauge = Gauge(device)
        self.phases = Phases(self.activity, device, self.gauge, self.places)
        self.pacer = Pacer(self.activity, self.gauge, shorten, capacity or _TYPICAL_CAPACITY)
        self.pacer.is_warm = lambda: all(n >= UPDATES for n in self.models.optimizers.values())
        self._stepping: list[weakref.ref[torch.optim.Optimizer]] = []
        self._in_backward = 0
        self._has_gradients = False  # a backward pass has run since the last update
        self._scoring: int | None = None  # the model that began the current evaluation
        self._largest_input = 0
        self._elsewhere: list[float] = []  # when backward ran without the device
        self._on_device = False  # of the model being called
        device.attach(self.places.here, self.failed)

    def is_inside_step(self) -> bool:
        return bool(self.places.calls.names or self._in_backward)

    def between_steps(self) -> bool:
        """False while a graph is being built, as in a hand-unrolled recurrence."""
        return self.phases.current != "forward"

    def fetching(self, loader: Pass) -> None:
        """A loader is asked for a batch. A `for` loop that is waiting for it is the same loop."""
        self._scoring = None
        for other in self.pacer.open:
            if other.loop.kind == "for" and not other.in_body and not other.loop.laps:
                other.feeder = other.feeder or loader

    def model_called(self, model: nn.Module, inputs: Any) -> None:
        weight = next(model.parameters(), None)
        self._on_device = not self._in_backward and self.models.is_on_device(weight)
        if not self._on_device:  # a loss, a transform, or a recomputation
            return
        self.places.learn(model)
        if self.models.add_model(model):
            self.models.tag_model(model)
            if self.ranks > 1:
                replicas = self.ranks // tensor_parallel_size(model)
                self.activity.replicas = min(self.activity.replicas, replicas)
            self.activity.parameters = max(self.activity.parameters, self.models.count())
            self.pacer.progressed()
        self._note_input(inputs)
        if torch.is_grad_enabled() and model.training:
            # Another model that ran just before without gradients was a teacher or an encoder.
            if self.phases.current == "evaluation" and self._scoring not in (None, id(model)):
                self.phases.current = "forward"
            self.phases.enter("forward")
        elif self.phases.current not in ("forward", "evaluation"):
            self._scoring = id(model)
            self.phases.enter("evaluation")
            self.say("evaluating")

    def model_returned(self, model: nn.Module) -> None:
        if self._on_device:
            self.activity.forwards += 1
            if not self.activity.backwards and self.between_steps():
                self._stepped()

    @contextmanager
    def moving(self, model: nn.Module) -> Iterator[None]:
        try:
            yield
        finally:
            self.models.tag_model(model)
        if self.phases.current == "setup":
            self.activity.loaded = self.gauge.read(self)

    @contextmanager
    def backward(self, outputs: Any = None) -> Iterator[None]:
        loss = first_tensor(outputs)
        if self._in_backward or (loss is not None and self._is_elsewhere(loss)):
            yield
            return
        if self.phases.current != "setup":  # whatever led up to this, that is what it was
            self.phases.current = "forward"
        self.phases.enter("backward")
        self._in_backward += 1
        try:
            yield
            self.activity.backwards += 1
            self._has_gradients = True
        finally:
            self._in_backward -= 1
            with self.device.clock.paused():
                self.models.tag_gradients()
            self.phases.split()
            # Clipping and unscaling belong to the update. With accumulation, none follows.
            self.phases.current = "optimizer" if self._stepping else "inputs"
        if not self.models.optimizers:  # the program updates its weights by hand
            self._updated()

    def optimizer_built(self, optimizer: torch.optim.Optimizer) -> None:
        self.activity.optimizers += optimizer not in self.models.optimizers
        self.models.optimizers.setdefault(optimizer, 0)
        self.pacer.progressed()

    def step_began(self, optimizer: torch.optim.Optimizer) -> None:
        if self._in_backward:
            return
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        self._stepping.append(weakref.ref(optimizer))
        if self._has_gradients and self.phases.current == "inputs":
            self.phases.current = "optimizer"
        self.phases.enter("optimizer")

    def step_ended(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        overflow = getattr(optimizer, "found_inf", None)  # fused optimizers skip by themselves
        skipped = isinstance(overflow, torch.Tensor) and bool(overflow)
        if not skipped:
            self.models.optimizers[optimizer] = self.models.optimizers.get(optimizer, 0) + 1
        if self._in_backward:
            self.activity.updates = max(self.activity.updates, self.models.optimizers[optimizer])
        elif not self._stepping:
            with self.device.clock.paused():
                self.models.tag_state()
            if self._has_gradients and not skipped:
                self._updated()
            self.phases.enter("inputs")

    @contextmanager
    def scaled_step(self, scaler: Any) -> Iterator[None]:
        before = sum(self.models.optimizers.values())
        yield
        self.activity.skipped_updates += sum(self.models.optimizers.values()) == before

    @contextmanager
    def saving(self, what: Any = None) -> Iterator[None]:
        before: Phase = self.phases.current
        if before == "setup":  # preparing data, not keeping a result
            yield
            return
        self.say("saving")
        self.phases.enter("saving")
        try:
            yield
        finally:
            self.phases.enter(before if before in ("forward", "backward") else "inputs")
            self.activity.spans[-1].saved_bytes = tensor_bytes(what)

    def failed(self, tried: int) -> None:
        """The device refused an allocation. The program may yet recover."""
        activity = self.activity
        self.models.tag_state()
        self.models.tag_gradients()
        self._stepping.clear()
        site, phase = self.places.site(), self.phases.current
        progress = activity.updates, activity.forwards
        activity.failures.append(Failure(tried, site, phase, *progress, len(activity.spans)))
        self.pacer.progressed()
        if sum((f.update, f.forwards) == progress for f in activity.failures) > _FRUITLESS_FAILURES:
            self.pacer.stop("it kept running out of memory")

    def note_fatal(self, error: BaseException) -> None:
        """Real devices do not say where they failed, but the error that ended the run does."""
        self.gauge.read(self)
        failures = self.activity.failures
        if not failures or failures[-1].update != self.activity.updates:
            self.failed(0)
        if not failures[-1].tried:
            failures[-1].site = self.places.site_of(error)

    def finish(self) -> Activity:
        for unfinished in reversed(list(self.pacer.open)):
            self.pacer.end(unfinished)
        self.models.tag_state()
        self.phases.split()
        self.activity.parameters = max(self.activity.parameters, self.models.count())
        return self.activity

    def _is_elsewhere(self, loss: torch.Tensor) -> bool:
        """Whether the program trains without the device. There is no use in waiting for that."""
        if self.models.is_on_device(loss) or self.phases.current in ("forward", "evaluation"):
            return False
        self._elsewhere.append(time.perf_counter())
        seconds = self._elsewhere[-1] - self._elsewhere[0]
        if not self.activity.forwards and seconds > _ELSEWHERE_SECONDS:
            self.pacer.stop("it was training somewhere else")
        return True

    def _note_input(self, inputs: Any) -> None:
        tensor = first_tensor(inputs)
        if tensor is None or not tensor.dim():
            return
        if tensor.numel() > self._largest_input:
            self._largest_input = tensor.numel()
            self.pacer.progressed()
        if not self.activity.backwards and self.phases.current != "forward":
            listed = inputs[0] and isinstance(inputs[0][0], list | tuple)  # as in detection
            self.activity.batch_size = len(inputs[0][0]) if listed else len(tensor)

    def _updated(self) -> None:
        self._has_gradients = False
        self.activity.updates += 1
        if self.activity.updates == 1:  # what came before was evaluation
            self.activity.steps.clear()
        with self.device.clock.paused():
            self.say(f"update {self.activity.updates}")
        self._stepped()

    def _stepped(self) -> None:
        with self.device.clock.paused():
            self.activity.steps.append(self.gauge.moment())
            self.pacer.stepped(lambda: Loop("steps", self.places.site(), None, Reading()))
