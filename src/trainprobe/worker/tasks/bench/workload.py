"""One model on the device, rearranged in place for each mode.

A copy for each mode would run out of memory where the real program does not.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainprobe.records.modes import Mode
from trainprobe.worker.jobs import training
from trainprobe.worker.jobs.batches import CHANNELS_LAST, is_movable, move
from trainprobe.worker.jobs.training import WEIGHT_DTYPES, State
from trainprobe.worker.nesting import mapped, tensors_in
from trainprobe.worker.tasks.bench.subjects import Subject

_NARROW = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_RECOMPILES = 64


class Workload:
    def __init__(self, subject: Subject, has_values: bool) -> None:
        self.step = subject.step
        self.state = state = subject.build()
        self.model = state.model
        tensors = [*self.model.parameters(), *self.model.buffers(), *subject.held]
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self.dtypes = {w.dtype for w in self.model.parameters() if w.is_floating_point()}
        self.batch: Any = None
        self.batches = state.flags.accumulate if self.step == "training" else 1  # in each run
        self._has_values = has_values
        self._source: Any = None
        self._form: tuple[torch.dtype, bool] | None = None
        self._saved = [t.detach().to("cpu", copy=True) for t in self.tensors if has_values]
        self.model.zero_grad()
        for group in state.optimizer.param_groups if state.optimizer else ():
            group["lr"] = 0.0  # the same work, but thousands of steps cannot move the weights

    @property
    def narrow(self) -> str | None:
        """The 16-bit type that the weights came in, if any."""
        return next((name for dtype, name in _NARROW.items() if dtype in self.dtypes), None)

    def convolves(self) -> bool:
        weights = list(self.model.parameters()) or self.tensors or list(tensors_in(self._source))
        return any(tensor.dim() in CHANNELS_LAST for tensor in weights) or any(
            isinstance(layer, nn.Conv1d | nn.ConvTranspose1d) for layer in self.model.modules()
        )

    def resize(self, size: int) -> None:
        """Make the inputs that every mode will get."""
        self.batch = self._form = self._source = None
        torch.manual_seed(self.state.flags.seed)
        batch = self.state.job.batch(size)
        self._source = move(batch, "cpu") if self._has_values else batch

    def state_for(self, mode: Mode) -> State:
        state = self.state
        precision = "fp32" if mode.precision == "default" else mode.precision
        model: Any = self.model
        if mode.compile:  # modes share a cache, and past its limit torch silently runs eagerly
            torch.compiler.config.recompile_limit = _RECOMPILES
            model = torch.compile(model, dynamic=False)
        scaled = precision == "fp16" and self.step == "training"
        return replace(
            state,
            flags=replace(state.flags, precision=precision),
            model=model,
            scaler=torch.amp.GradScaler(state.device, enabled=scaled),
        )

    def arrange(self, mode: Mode, afresh: bool = False) -> None:
        """Give weights and inputs the mode's dtype and layout; `afresh`, their first values too."""
        form = WEIGHT_DTYPES.get(mode.precision, torch.float32), mode.channels_last
        if form == self._form and not afresh:
            return
        self.batch = self._form = None
        self.model.zero_grad()
        with torch.no_grad():
            for index, tensor in enumerate(self.tensors):
                recast = _reform(tensor, *form)
                if self._has_values and (recast or afresh):
                    tensor.copy_(self._saved[index])
            self._arrange_optimizer(afresh)
        for layer in self.model.modules():
            if isinstance(layer, nn.RNNBase) and self.state.device == "cuda":
                layer.flatten_parameters()
        self.batch = move(mapped(_own_copy, self._source, is_movable), self.state.device, *form)
        self._form = form

    def run(self, state: State) -> Any:
        """What is timed."""
        if self.step == "training":
            return training.train_step(state, self.batch)
        return self.forward(state)

    def forward(self, state: State) -> Any:
        """One batch, with its backward pass when training, but without an update."""
        if self.step == "inference":
            return training.infer(state, self.batch)
        if self.step == "call":
            with training.autocast(state):
                return state.model(*self.batch[0], **self.batch[1])
        self.model.zero_grad()
        loss = training.compute_loss(state, self.batch)
        if loss.requires_grad:  # the first timed step says what is wrong if it does not
            state.scaler.scale(loss).backward()
        return loss.detach()

    def settle(self, state: State) -> bool:
        """Step until the loss scale lets an update through. False if none does."""
        for _ in range(training.MOST_SKIPS if self.step == "training" else 0):
            if state.updates:
                break
            self.run(state)
        return self.step != "training" or state.updates > 0

    def resident(self) -> Iterator[torch.Tensor]:
        """What stays on the device between calls."""
        optimizer = self.state.optimizer
        moments = list(optimizer.state.values()) if optimizer else []
        return tensors_in([self.tensors, self.batch, moments])

    def _arrange_optimizer(self, afresh: bool) -> None:
        """foreach kernels fall back to a slow loop unless state is laid out like its weight."""
        optimizer = self.state.optimizer
        for weight, moments in optimizer.state.items() if optimizer else ():
            for name, value in moments.items():
                if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                    continue
                if value.shape == weight.shape and name != "step":
                    wanted = weight.dtype, weight.stride(), weight.device
                    if (value.dtype, value.stride(), value.device) != wanted:
                        moments[name] = value = torch.empty_like(weight).copy_(value)
                if afresh and self._has_values:  # an earlier mode may have spoiled it
                    value.nan_to_num_(0.0, 0.0, 0.0)


def _reform(tensor: torch.Tensor, dtype: torch.dtype, channels_last: bool) -> bool:
    """Change a tensor's dtype and layout, keeping its identity. True if its dtype changed."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.itemsize < 2:
        return False
    recast = tensor.dtype != dtype
    layout = torch.preserve_format
    if tensor.dim() in CHANNELS_LAST:
        layout = CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format
    if (changed := tensor.to(dtype=dtype, memory_format=layout)) is not tensor:
        tensor.data = changed
    return recast


def _own_copy(leaf: Any) -> Any:
    """A model may write to its inputs, and they may have come in any layout."""
    dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    return leaf.clone(memory_format=torch.contiguous_format) if dense else leaf
