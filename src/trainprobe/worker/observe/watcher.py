"""Follows a program through its phases, and counts its steps."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainprobe.records.activity import Activity, Failure, Loop, Phase, Reading
from trainprobe.when_imported import when_imported
from trainprobe.worker.devices.base import Device
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import first_tensor, leaves, tensors_in
from trainprobe.worker.observe.gauge import Gauge
from trainprobe.worker.observe.models import Models
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.observe.sharding import tensor_parallel_size
from trainprobe.worker.pace.pacer import UPDATES, Pacer, Pass

_FRUITLESS_FAILURES = 64
_ELSEWHERE_SECONDS = 5.0
_TYPICAL_CAPACITY = 8 << 30


class Watcher(Listener):
    def __init__(
        self,
        hooks: Hooks,
        device: Device,
        shorten: bool,
        capacity: int | None,
        say: Callable[[str], None],
    ) -> None:
        self.activity = Activity()
        self.device = device
        self.say = say
        self.ranks = 1
        self.hooks, self.places = hooks, hooks.places
        self.models = Models(device)
        self.gauge = Gauge(device)
        self.phases = Phases(self.activity, device, self.gauge, self.places)
        self.pacer = Pacer(self.activity, hooks, self.gauge, shorten, capacity or _TYPICAL_CAPACITY)
        self.pacer.is_warm = lambda: all(n >= UPDATES for n in self.models.optimizers.values())
        self._stepping: list[weakref.ref[torch.optim.Optimizer]] = []
        self._is_backward_ours = False  # it runs on the device
        self._has_gradients = False  # a backward pass has run since the last update
        self._scoring: int | None = None  # the model that began the current evaluation
        self._largest_input = 0
        self._elsewhere: list[float] = []  # when backward ran without the device
        self._on_device = False  # of the model being called
        device.attach(self.places.here, self.failed)

    def install(self) -> None:
        hooks = self.hooks
        hooks.listen(self)
        hooks.install()
        hooks.replace(torch, "save", self._save)
        when_imported("safetensors.torch", lambda m: hooks.replace(m, "save_file", self._save))
        nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, parameter: self.device.tag([parameter], "weights")
        )

    def between_steps(self) -> bool:
        """False while a graph is being built, as in a hand-unrolled recurrence."""
        return self.phases.current != "forward"

    def fetching(self, loader: Pass) -> None:
        """A loader is asked for a batch. A `for` loop that is waiting for it is the same loop."""
        self._scoring = None
        for other in self.pacer.open:
            if other.loop.kind == "for" and not other.in_body and not other.loop.laps:
                other.feeder = other.feeder or loader

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        weight = next(model.parameters(), None)
        self._on_device = self.models.is_on_device(weight)
        if not self._on_device:  # a loss or a transform
            return
        if self.models.add_model(model):
            self.models.tag_model(model)
            if self.ranks > 1:
                replicas = self.ranks // tensor_parallel_size(model)
                self.activity.replicas = min(self.activity.replicas, replicas)
            self.activity.parameters = max(self.activity.parameters, self.models.count())
            self.pacer.progressed()
        self._note_input((args, kwargs))
        if with_gradients and model.training:
            # Another model that ran just before without gradients was a teacher or an encoder.
            if self.phases.current == "evaluation" and self._scoring not in (None, id(model)):
                self.phases.current = "forward"
            self.phases.enter("forward")
        elif self.phases.current not in ("forward", "evaluation"):
            self._scoring = id(model)
            self.phases.enter("evaluation")
            self.say("evaluating")

    def finished(self, model: nn.Module) -> None:
        if self._on_device:
            self.activity.forwards += 1
            if not self.activity.backwards and self.between_steps():
                self._stepped()

    def moved(self, model: nn.Module) -> None:
        self.models.tag_model(model)
        if self.phases.current == "setup":
            self.activity.loaded = self.gauge.read(self)

    def backward_began(self, loss: torch.Tensor | None) -> None:
        self._is_backward_ours = loss is None or not self._is_elsewhere(loss)
        if self._is_backward_ours:
            if self.phases.current != "setup":  # whatever led up to this, that is what it was
                self.phases.current = "forward"
            self.phases.enter("backward")

    def backward_ended(self) -> None:
        if self._is_backward_ours:
            self.activity.backwards += 1
            self._has_gradients = True
            self.backward_failed()
            if not self.models.optimizers:  # the program updates its weights by hand
                self._updated()

    def backward_failed(self) -> None:
        if self._is_backward_ours:
            with self.device.clock.paused():
                self.models.tag_gradients()
            self.phases.split()
            # Clipping and unscaling belong to the update. With accumulation, none follows.
            self.phases.current = "optimizer" if self._stepping else "inputs"

    def grouped(self, optimizer: torch.optim.Optimizer) -> None:
        self.activity.optimizers += optimizer not in self.models.optimizers
        self.models.optimizers.setdefault(optimizer, 0)
        self.pacer.progressed()

    def step_began(self, optimizer: torch.optim.Optimizer) -> None:
        if self.hooks.in_backward:
            return
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        self._stepping.append(weakref.ref(optimizer))
        if self._has_gradients and self.phases.current == "inputs":
            self.phases.current = "optimizer"
        self.phases.enter("optimizer")

    def step_ended(self, optimizer: torch.optim.Optimizer, overflowed: bool) -> None:
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        if not overflowed:
            self.models.optimizers[optimizer] = self.models.optimizers.get(optimizer, 0) + 1
        if self.hooks.in_backward:
            self.activity.updates = max(self.activity.updates, self.models.optimizers[optimizer])
        elif not self._stepping:
            with self.device.clock.paused():
                self.models.tag_state()
            if self._has_gradients and not overflowed:
                self._updated()
            self.phases.enter("inputs")

    def skipped(self, optimizer: torch.optim.Optimizer, scale: float) -> None:
        self.activity.skipped_updates += 1

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before: Phase = self.phases.current
        if before == "setup":  # preparing data, not keeping a result
            return save(*args, **kwargs)
        self.say("saving")
        self.phases.enter("saving")
        try:
            return save(*args, **kwargs)
        finally:
            self.phases.enter(before if before in ("forward", "backward") else "inputs")
            self.activity.spans[-1].saved_bytes = _tensor_bytes(args[:1])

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


def _tensor_bytes(saved: Any) -> int:
    parts = (leaf for _, leaf in leaves(saved))
    whole = [[*p.parameters(), *p.buffers()] if isinstance(p, nn.Module) else p for p in parts]
    return sum(t.numel() * t.element_size() for t in tensors_in(whole) if not is_lazy(t))
