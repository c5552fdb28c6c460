"""Follows a program through its phases, and counts its steps."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainprobe.records.activity import Activity, Failure, Phase, Reading
from trainprobe.records.loops import SAVING
from trainprobe.records.machine import HostUse
from trainprobe.records.trial import Pace, TimingOptions
from trainprobe.when_imported import when_imported
from trainprobe.worker.devices.base import Device
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import first_tensor, leaves, tensors_in
from trainprobe.worker.observe.models import Models
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.observe.sharding import tensor_parallel_size
from trainprobe.worker.pace.pacer import Pacer

_FRUITLESS_FAILURES = 64
_KEPT_FAILURES = 1000
_KEPT_STEPS = 2000
_ELSEWHERE_SECONDS = 5.0
_SAYING_SECONDS = 0.1
_WRITING_A_BYTE = 1 / 500e6  # an allowance: a simulated checkpoint is mostly holes
_now = time.perf_counter  # the real one


class Watcher(Listener):
    def __init__(self, hooks: Hooks, device: Device, pace: Pace, timing: TimingOptions) -> None:
        self.activity = Activity()
        self.hooks, self.places, self.device = hooks, hooks.places, device
        self.say: Callable[[str], None] = lambda text: None
        self.on_first_model: Callable[[], None] = lambda: None
        # Given a loader and the iterator that reads it, returns the one to use.
        self.on_batches: Callable[[Any, Any], Any] = lambda loader, batches: batches
        self.host_use: Callable[[], HostUse | None] = lambda: None
        self.ranks = 1
        self.models = Models(device)
        self.phases = Phases(self.activity, device, self.places)
        self.pacer = Pacer(self.activity, device, self.phases, pace, timing)
        self.pacer.is_warm = self.models.are_warm
        self.replays = False  # calls that have been seen may be skipped
        self.is_model_on_device = False  # of the one being called
        # For the loader that gave the last batch:
        self.values_used = 0  # times that the program went by the values in its data
        self.input_shape: Any = None  # of the first model since; None until one is called
        self._thread = threading.get_ident()
        self._stepping: list[weakref.ref[Optimizer]] = []
        self._is_backward_ours = False  # it runs on the device
        self._has_gradients = False  # a backward pass has run since the last update
        self._scoring: int | None = None  # the model that began the current evaluation
        self._sized: tuple[int, list[int]] | None = None  # which model gave the batch size, when
        self._elsewhere = 0.0  # when backward first ran without the device
        self._recorded = 0  # allocations, when the backward pass or the optimizer's step began
        self._said = 0.0
        device.attach(self.places.here, self.failed)

    def install(self) -> None:
        hooks = self.hooks
        hooks.listen(self)
        hooks.install()
        if self.device.kind == "cpu":  # an accelerator works on meanwhile, and would have to wait
            hooks.while_listening = self.device.clock.paused()
        hooks.replace(torch, "save", self._save)
        when_imported("safetensors.torch", lambda m: hooks.replace(m, "save_file", self._save))
        nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, parameter: self.device.tag([parameter], "weights")
        )

    def may_replay(self) -> bool:
        until = self.pacer.pace.full_from
        is_due = until is None or self.activity.updates < until
        return self.replays and is_due and threading.get_ident() == self._thread

    def note_unsteady(self) -> None:
        """A call that had been skipped did something else when it next ran in full."""
        if (site := self.places.site()) not in self.activity.unsteady:
            self.activity.unsteady.append(site)

    def fetching(self) -> None:
        self._scoring = None

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        self.is_model_on_device = self.models.is_on_device(self.models.first_weight(model))
        if not self.is_model_on_device:  # a loss or a transform
            return
        self.device.clock.set_aside(True)
        self.device.settle(survived=False)
        if self.models.add_model(model):
            self._met(model)
        self._note_input(model, args, kwargs)
        phases = self.phases
        if with_gradients and model.training:
            # Another model that ran just before without gradients was a teacher or an encoder.
            if phases.current == "evaluation" and self._scoring not in (None, id(model)):
                phases.rename("forward")
            phases.enter("forward")
        elif phases.current not in ("forward", "evaluation"):
            self._scoring = id(model)
            phases.enter("evaluation")
            self._tell("evaluating")
        elif phases.history.is_full:
            phases.split()

    def finished(self, model: nn.Module) -> None:
        if self.is_model_on_device:
            self.device.settle(survived=True)
            self.activity.forwards += 1
            if not self.activity.backwards and self.phases.current != "forward":
                self._stepped()
            else:
                self.pacer.check()
            self.device.clock.set_aside(False)

    def moved(self, model: nn.Module) -> None:
        self.models.tag_model(model)
        if self.phases.current == "setup":
            self.activity.loaded = self.phases.peek()

    def backward_began(self, loss: torch.Tensor | None) -> None:
        self._is_backward_ours = loss is None or not self._is_elsewhere(loss)
        if self._is_backward_ours:
            if self.phases.current != "setup":  # whatever led up to this, that is what it was
                self.phases.rename("forward")
            self.device.clock.set_aside(True)
            self.phases.enter("backward")
            self._recorded = self.device.recorded()

    def backward_ended(self) -> None:
        if self._is_backward_ours:
            self.device.settle(survived=True)
            self.activity.backwards += 1
            self._has_gradients = True
            self.backward_failed()
            if not self.models.optimizers:  # the program updates its weights by hand
                self._updated()

    def backward_failed(self) -> None:
        if self._is_backward_ours:
            self._tag(self.models.tag_gradients)
            self.phases.split()
            # Clipping and unscaling belong to the update. With accumulation, none follows.
            self.phases.rename("optimizer" if self._stepping else "inputs")
            self.device.clock.set_aside(False)

    def grouped(self, optimizer: Optimizer) -> None:
        self.activity.optimizers += optimizer not in self.models.optimizers
        self.models.optimizers.setdefault(optimizer, 0)

    def step_began(self, optimizer: Optimizer) -> None:
        if self.hooks.in_backward:
            return
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        self._stepping.append(weakref.ref(optimizer))
        if self._has_gradients and self.phases.current == "inputs":
            self.phases.rename("optimizer")
        self.device.clock.set_aside(True)
        self.phases.enter("optimizer")

    def stepping(self, optimizer: Optimizer) -> None:
        if not self.hooks.in_backward:
            self.device.clock.set_aside(True)  # again, since a closure may have run
            self._recorded = self.device.recorded()

    def step_ended(self, optimizer: Optimizer, overflowed: bool) -> None:
        self._stepping = [ref for ref in self._stepping if ref() not in (None, optimizer)]
        if not overflowed:
            self.models.optimizers[optimizer] = self.models.optimizers.get(optimizer, 0) + 1
        if self.hooks.in_backward:
            self.activity.updates = max(self.activity.updates, self.models.optimizers[optimizer])
        elif not self._stepping:
            self._tag(self.models.tag_state)
            if self._has_gradients and not overflowed:
                self._updated()
            self.phases.enter("inputs")
            self.device.clock.set_aside(False)

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        self.activity.skipped_updates += 1

    def failed(self, tried: int) -> None:
        """The device refused an allocation. The program may yet recover."""
        activity, failures = self.activity, self.activity.failures
        self.models.tag_state()
        self.models.tag_gradients()
        self._stepping.clear()
        site, phase = self.places.site(), self.phases.current
        progress = activity.updates, activity.forwards
        position = self.pacer.position()
        del failures[_KEPT_FAILURES:]
        failures.append(Failure(tried, site, phase, *progress, self.phases.serial, position))
        self.phases.history.begin_again()
        self.pacer.note_trends()
        if sum((f.update, f.forwards) == progress for f in failures) > _FRUITLESS_FAILURES:
            self.pacer.stop("it kept running out of memory")

    def note_fatal(self, error: BaseException) -> None:
        """Real devices do not say where they failed, but the error that ended the run does."""
        self.phases.peek()
        failures = self.activity.failures
        if not failures or failures[-1].update != self.activity.updates:
            self.failed(0)
        if not failures[-1].tried:
            failures[-1].site = self.places.site_of(error)

    def finish(self, is_over: bool) -> Activity:
        """`is_over` says that the program came to its own end."""
        self.pacer.finish()
        self.activity.paced_seconds = self.pacer.budget.seconds()
        self.models.tag_state()
        if is_over and self.phases.current == "inputs" and self.activity.backwards:
            self.phases.rename("after training")
        self.phases.split()
        self.phases.history.clear()
        self.activity.times = self.device.clock.times
        self.activity.skipped_times = self.device.clock.skipped
        self.activity.parameters = max(self.activity.parameters, self.models.count())
        self.activity.host = self.host_use()
        return self.activity

    def _met(self, model: nn.Module) -> None:
        with self.device.clock.paused():
            if not self.activity.forwards:
                self.on_first_model()
            self.models.tag_model(model)
            if self.ranks > 1:
                replicas = self.ranks // tensor_parallel_size(model)
                self.activity.replicas = min(self.activity.replicas, replicas)
            self.activity.parameters = max(self.activity.parameters, self.models.count())

    def _tag(self, tag: Callable[[], None]) -> None:
        """It looks at every weight, which a skipped step has no need of."""
        is_skipped = self.activity.replayed and self.device.recorded() - self._recorded < 8
        if not is_skipped:
            with self.device.clock.paused():
                tag()

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before: Phase = self.phases.current
        if before == "setup":  # preparing data, not keeping a result
            return save(*args, **kwargs)
        self._tell("saving")
        self.activity.saves_seen += 1
        self.phases.enter("saving")
        clock = self.device.clock
        began = sum(clock.times)
        try:
            return save(*args, **kwargs)
        finally:
            with clock.paused():
                if self.device.is_simulated:
                    least = _WRITING_A_BYTE * _tensor_bytes(args[:1])
                    clock.spend(max(least - (sum(clock.times) - began), 0), SAVING)
            self.phases.enter(self.pacer.idle_phase() if before == "evaluation" else before)

    def _is_elsewhere(self, loss: torch.Tensor) -> bool:
        """Whether the program trains without the device. There is no use in waiting for that."""
        if self.phases.current in ("forward", "evaluation") or self.models.is_on_device(loss):
            return False
        self._elsewhere = self._elsewhere or _now()
        if not self.activity.forwards and _now() - self._elsewhere > _ELSEWHERE_SECONDS:
            self.pacer.stop("it was training somewhere else")
        return True

    def _note_input(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self.input_shape is None:
            first = first_tensor((args, kwargs))
            self.input_shape = () if first is None or first.is_nested else first.shape
        if self.activity.backwards:
            return
        size, known = _batch_size(args, kwargs), self.activity.batch_size
        laps = [each.at for each in self.pacer.open]
        if self.phases.current != "forward":
            self._sized, self.activity.batch_size = (id(model), laps), size or known
        elif self._sized and self._sized[0] == id(model) and self._sized[1] != laps:
            # An agent acts on single states for a while, and then learns from a batch of them.
            self.activity.batch_size = max(size or 0, known or 0) or None

    def _updated(self) -> None:
        self._has_gradients = False
        self.activity.updates += 1
        if self.activity.updates == 1:  # what came before was evaluation
            self.activity.steps.clear()
        self._tell(f"update {self.activity.updates}")
        self._stepped()

    def _stepped(self) -> None:
        if len(self.activity.steps) < _KEPT_STEPS:
            with self.device.clock.paused():
                operators, clock, waited = self.phases.moment()
                self.activity.steps.append(Reading(operators=operators, clock=clock, waited=waited))
        self.pacer.stepped()

    def _tell(self, text: str) -> None:
        if self.pacer.lockstep or _now() - self._said > _SAYING_SECONDS:
            with self.device.clock.paused():
                self.say(text)
            self._said = _now()


def _batch_size(args: Any, kwargs: Any) -> int | None:
    """The first axis of the first input, unless that is one image in a list, as in detection."""
    tensor = first_tensor((args, kwargs))
    if tensor is None or not tensor.dim():
        return None
    first = next(iter([*args, *kwargs.values()]))
    is_listed = isinstance(first, list | tuple) and bool(first) and first[0] is tensor
    is_image = is_listed and tensor.dim() == 3 and tensor.size(0) in (1, 3, 4)
    return len(first) if is_image else tensor.size(0)


def _tensor_bytes(saved: Any) -> int:
    parts = (leaf for _, leaf in leaves(saved))
    whole = [[*p.parameters(), *p.buffers()] if isinstance(p, nn.Module) else p for p in parts]
    return sum(t.numel() * t.element_size() for t in tensors_in(whole) if not is_lazy(t))
