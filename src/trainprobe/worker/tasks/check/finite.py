"""The `finite` check: loss, gradients and weights, and the headroom of fp16."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprobe.records.checks import Check
from trainprobe.records.wording import count
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import tensors
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check.census import flawed_loss
from trainprobe.worker.tasks.check.values import flaw, largest

_FP16_MAX = torch.finfo(torch.float16).max
_LITTLE_HEADROOM = 4.0
_HOPELESS_SKIPS = 32  # in a row; so is any skip at a scale below 1, which enlarges nothing
_ALWAYS_MEASURED = 8  # backward passes; after them, activations are measured in one out of 8


class Finite(Listener):
    def __init__(self, hooks: Hooks, name_of: Callable[[torch.Tensor], str]) -> None:
        self._hooks = hooks
        self._name_of = name_of
        self.fault = ""
        self.trace_from: int | None = None  # the backward pass to trace, to learn the cause
        self.loss: float | None = None
        self.steps = 0
        self._skips = 0
        self._skips_in_a_row: dict[int, int] = {}
        self._peak = (0.0, "")
        self._bad_output: tuple[str, int] | None = None

    @property
    def headroom(self) -> float | None:
        return _FP16_MAX / self._peak[0] if self._peak[0] else None

    @property
    def only_skipped(self) -> bool:
        return self._skips > 0 and not self.steps

    def returned(self, module: nn.Module, output: Any) -> None:
        names, passes = self._hooks.places.calls.names, self._hooks.backwards
        measured = passes < _ALWAYS_MEASURED or passes % _ALWAYS_MEASURED == 0
        if not (measured or len(names) == 1):
            return
        for tensor in tensors(output).values():
            if measured and tensor.dtype == torch.float16 and tensor.requires_grad:
                sizes = tensor.detach().abs()
                # Masks are filled with the largest value there is, or with infinity.
                size = largest(sizes.masked_fill(~(sizes < _FP16_MAX * 0.99), 0))
                self._peak = max(self._peak, (size, names[-1]))
            if len(names) == 1 and not self._bad_output and flaw(tensor) == "NaN":
                self._bad_output = names[0], passes

    def backward_began(self, loss: torch.Tensor | None) -> None:
        if loss is None:
            return
        if kind := flaw(loss):
            self._fail(f"The loss is {kind} in {self._now()}.", self._hooks.backwards)
        elif loss.numel() == 1 and not loss.is_complex():
            self.loss = loss.item()

    def stepping(self, optimizer: Optimizer) -> None:
        self._skips_in_a_row.pop(id(optimizer), None)
        if found := self._first_flaw(weights_of(optimizer), lambda weight: weight.grad):
            self._fail(
                f"The gradient of {found} in {self._now()}, although the loss is finite.",
                self._hooks.backwards - 1,
            )

    def stepped(self, optimizer: Optimizer) -> None:
        weights = weights_of(optimizer)
        if found := self._first_flaw(weights, lambda weight: weight):
            advice = "Look at its learning rate and eps."
            if any(weight.dtype == torch.float16 for weight in weights):
                advice = "In fp16 its eps and state underflow: keep fp32 weights and use autocast."
            name = type(optimizer).__name__
            self._fail(f"{name} made {found} in {self._now()}, from finite gradients. {advice}")
        self.steps += 1

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        self._skips += 1
        run = self._skips_in_a_row[id(optimizer)] = self._skips_in_a_row.get(id(optimizer), 0) + 1
        if scale < 1 or run >= _HOPELESS_SKIPS:
            self._fail(
                f"The GradScaler skipped {count(run, 'step')} in a row, and the gradients are "
                f"still not finite at a scale of {scale:g}.",
                self._hooks.backwards - 1,
            )

    def ended(self, gave_up: bool) -> None:
        """A program that guards against NaN ends before backward() is given the loss."""
        if (loss := flawed_loss()) is not None:
            fault = f"The program ended in {self._now()}, with a loss of {flaw(loss)}."
            self._fail(fault, self._hooks.backwards)
        if gave_up and self._bad_output:
            self._fail(f"The output of {self._bad_output[0]} holds NaN.", self._bad_output[1])

    def verdict(self) -> Check:
        if self.fault:
            return Check("finite", "fail", self.fault)
        if self.only_skipped or max(self._skips_in_a_row.values(), default=0) > 1:
            self.trace_from = self._hooks.backwards - 1  # a smaller scale may not be the cure
        if self.only_skipped:
            detail = f"The GradScaler skipped all {count(self._skips, 'step')}."
            return Check("finite", "skip", detail)
        if not self._hooks.backwards:
            return Check("finite", "skip", "The program never called backward().")
        passes = count(self._hooks.backwards, "backward pass")
        detail = f"Loss, gradients and weights stayed finite over {passes}."
        if self._skips:
            detail += f" The GradScaler skipped {count(self._skips, 'step')} to find its scale."
        if self.headroom:
            size, name = self._peak
            detail += (
                f" The largest fp16 activation, {size:.4g} in {name}, is "
                f"{self.headroom:,.1f} times below overflow."
            )
        return Check("finite", "pass", detail)

    def warnings(self) -> list[str]:
        found = []
        if self.headroom and self.headroom < _LITTLE_HEADROOM and not self.fault:
            found.append(f"{self._peak[1]} is close to fp16's limit. bf16 has far more range.")
        if self._bad_output and not self.fault:
            found.append(f"An output of {self._bad_output[0]} held NaN, which reached no loss.")
        return found

    def _first_flaw(self, weights: Iterable[torch.Tensor], part: Callable[[Any], Any]) -> str:
        for weight in weights:
            if part(weight) is not None and (kind := flaw(part(weight))):
                verb = "" if part(weight) is weight else "is "
                return f"{self._name_of(weight)} {verb}{kind}"
        return ""

    def _now(self) -> str:
        return f"step {self.steps + self._skips + 1}"

    def _fail(self, fault: str, trace_from: int | None = None) -> None:
        if not self.fault:
            self.fault, self.trace_from = fault, trace_from
