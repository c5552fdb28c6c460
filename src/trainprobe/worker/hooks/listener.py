"""What can be heard of a running program."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


class Listener:
    """Its methods run without gradients, and what they do raises no further events.

    A model is a module that is called by no other module, and not during backward.
    """

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        """A model is about to run."""

    def returned(self, module: nn.Module, output: Any) -> None:
        """Any module has run with gradients."""

    def finished(self, model: nn.Module) -> None:
        """A model has run."""

    def moved(self, model: nn.Module) -> None:
        """A module has gone to another device or dtype, or has tried to."""

    def backward_began(self, loss: torch.Tensor | None) -> None:
        """`loss` is as it was before any GradScaler."""

    def backward_ended(self) -> None:
        pass

    def backward_failed(self) -> None:
        pass

    def grouped(self, optimizer: Optimizer) -> None:
        """An optimizer has been given a group of parameters."""

    def step_began(self, optimizer: Optimizer) -> None:
        """`step` has been called. Its closure, if it has one, is still to run."""

    def stepping(self, optimizer: Optimizer) -> None:
        """The gradients are final, and the weights have not moved yet."""

    def stepped(self, optimizer: Optimizer) -> None:
        pass

    def step_ended(self, optimizer: Optimizer, overflowed: bool) -> None:
        """`step` has returned. A fused optimizer skips the update by itself after an overflow."""

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        """A GradScaler found an overflow and left the step out."""
