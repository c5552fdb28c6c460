"""A mode's outputs beside those of strict fp32, on the same weights and inputs."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from trainprobe.worker.jobs.training import State
from trainprobe.worker.nesting import leaves, tensors_in
from trainprobe.worker.tasks.bench.workload import Workload
from trainprobe.worker.tasks.check.values import largest

Outputs = list[torch.Tensor]


@dataclass
class Layers:
    """What the layers gave in one pass."""

    largest: float = 0.0
    largest_name: str | None = None
    first_bad: str | None = None
    narrow: bool = False  # some output had 16 bits


def outputs_of(workload: Workload, state: State, seed: int = 0) -> Outputs:
    """The model's outputs, on the host. A loss alone would average their errors away."""
    seen: Outputs = []
    random.seed(seed)
    torch.manual_seed(seed)
    with _without_dropout(workload.model), ExitStack() as hooks:
        if not isinstance(state.model, torch.jit.ScriptModule):
            hook = state.model.register_forward_hook(lambda *call: seen.extend(_copies(call[2])))
            hooks.callback(hook.remove)
        result = workload.forward(state)
    return seen or _copies(result)


def difference(outputs: Outputs, reference: Outputs) -> tuple[float, float] | None:
    """The largest error: as a share of its output's largest magnitude, and as it is.

    None if the outputs do not compare.
    """
    if not reference or [t.shape for t in outputs] != [t.shape for t in reference]:
        return None
    pairs = list(zip(outputs, reference, strict=True))
    # Labels and indices flip at the least change, so they count only where they are all there is.
    pairs = [pair for pair in pairs if pair[1].is_floating_point()] or pairs
    relative = absolute = 0.0
    for ours, theirs in pairs:
        wide = torch.promote_types(theirs.dtype, torch.float32)
        ours, theirs = ours.to(wide), theirs.to(wide)
        gap = largest((ours - theirs).masked_fill_(ours == theirs, 0))
        scale = largest(theirs.nan_to_num(0.0, 0.0, 0.0))
        if not math.isfinite(gap):
            return None
        relative, absolute = max(relative, gap / (scale or 1.0)), max(absolute, gap)
    return relative, absolute


def is_finite(outputs: Outputs, reference: Outputs | None) -> bool:
    """Minus infinity where strict fp32 has it too is a mask, not an overflow."""
    alike = reference is not None and [t.shape for t in outputs] == [t.shape for t in reference]
    for index, tensor in enumerate(outputs):
        good = tensor.isfinite()
        if reference is not None and alike and tensor.is_floating_point():
            good |= tensor.isneginf() & reference[index].isneginf()
        if not good.all():
            return False
    return True


def has_finite_update(workload: Workload) -> bool:
    """After a step. With a learning rate of zero, a bad gradient still spoils its weight."""
    return all(bool(weight.isfinite().all()) for weight in workload.model.parameters())


def watch_layers(model: nn.Module, run: Callable[[], Any]) -> Layers:
    found = Layers()

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
                continue
            found.narrow |= tensor.itemsize == 2
            size = largest(tensor)
            if not math.isfinite(size):
                found.first_bad = found.first_bad or name
            elif found.largest < size < torch.finfo(tensor.dtype).max / 2:  # not a mask's fill
                found.largest, found.largest_name = size, name

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                name = f"layer {path} ({type(layer).__name__})" if path else "the output"
                hooks.callback(layer.register_forward_hook(partial(note, name)).remove)
        run()
    return found


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Masks differ between dtypes and layouts even under one seed. eval() would change more."""
    with ExitStack() as undo:
        for layer in model.modules():
            stochastic = any(word in type(layer).__name__ for word in ("Drop", "Stochastic"))
            for name, value in list(vars(layer).items()) if layer.training else ():
                is_rate = "drop" in name or (stochastic and name == "p")
                if is_rate and isinstance(value, float) and 0 < value < 1:
                    undo.callback(setattr, layer, name, value)
                    setattr(layer, name, 0.0)
        yield


def _copies(output: Any) -> Outputs:
    found = []
    for _, leaf in leaves(output):
        if isinstance(leaf, float) or getattr(getattr(leaf, "dtype", None), "kind", "") == "f":
            found.append(torch.tensor(leaf))  # a number or a NumPy array
        elif isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            found.append(leaf.detach().to_dense().to("cpu", copy=True))
    return found
