"""Every kind of target, as a Subject: a state for the built-in loop, and batches of any size."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.records.bench_trials import Step
from trainprobe.worker.jobs.batches import Noise, is_movable
from trainprobe.worker.jobs.flags import Flags
from trainprobe.worker.jobs.losses import own_loss
from trainprobe.worker.jobs.training import State, build_state
from trainprobe.worker.nesting import mapped, tensors_in
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.bench.capture import Captured, unwrapped
from trainprobe.worker.tasks.bench.cases import BUILT_IN
from trainprobe.worker.tasks.bench.live import Arguments, Live


@dataclass
class Subject:
    name: str
    step: Step
    batch_size: int | None  # of its own inputs; None if they have no batch axis
    build: Callable[[], State]  # on the device, so it can run out of memory
    held: list[torch.Tensor] = field(default_factory=list)  # beside the model's own tensors
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._function = [function]
        self.weights = nn.ParameterList(t for t in tensors if isinstance(t, nn.Parameter))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function[0](*args, **kwargs)


def from_job(name: str, job: Job, flags: Flags, device: str, train: bool | None) -> Subject:
    flags = replace(flags, inference=flags.inference or train is False)
    step: Step = "inference" if flags.inference else "training"
    return Subject(name, step, flags.batch_size, lambda: build_state(job, flags, device))


def from_case(name: str, device: str, train: bool | None) -> Subject:
    case = BUILT_IN[name]
    loss = _stand_in_loss if train else _call
    job = Job(case.model, lambda n: ((Noise((n, *case.sample)),), {}), loss)
    return from_job(name, job, Flags(), device, bool(train))


def from_live(name: str, live: Live, device: str, train: bool | None) -> Subject:
    given = live.function
    model = unwrapped(given) if isinstance(given, nn.Module) else _Function(given, live.tensors)
    subject = _from_call(name, Captured(model, live.arguments), device, bool(train))
    subject.held = live.tensors
    if train is None and isinstance(model, _Function):
        subject.step = "call"
    return subject


def from_program(name: str, found: Captured, device: str, train: bool | None) -> Subject:
    subject = _from_call(name, found, device, found.trains if train is None else train)
    kind = type(found.model).__name__
    subject.assumptions.insert(
        0, f"The program's {kind} is timed on its first batch, without its data loading."
    )
    if found.optimizer is not None:
        own = {id(weight) for weight in found.model.parameters()}
        trained = weights_of(found.optimizer)
        share = sum(p.numel() for p in trained if id(p) in own) / sum(p.numel() for p in trained)
        if share < 0.95:
            subject.warnings.append(
                f"{kind} holds only {share:.0%} of the weights that the program trains, and the "
                "rest are not timed. A Job can describe the whole step."
            )
    return subject


def _from_call(name: str, found: Captured, device: str, train: bool) -> Subject:
    model, size = found.model, _batch_size(found.arguments)
    optimizer = found.optimizer
    job = Job(
        lambda: model,
        lambda n: found.arguments if size in (n, None) else _resized(found.arguments, size or 1, n),
        _stand_in_loss if train else _call,
        None if optimizer is None else lambda params: optimizer,
    )
    subject = from_job(name, job, Flags(), device, train)
    subject.batch_size = size
    if train:
        subject.assumptions.append(
            f"A step uses {type(optimizer).__name__ if optimizer else 'AdamW'}, and a squared "
            "error on the outputs unless the model returns its own loss."
        )
    if any(getattr(layer, "batch_first", True) is False for layer in model.modules()):
        subject.warnings.append(
            "The first axis of the inputs is taken for the batch, but a layer has "
            "batch_first=False. If the inputs have time first, the batch sizes are wrong."
        )
    return subject


def _call(model: nn.Module, batch: Arguments) -> Any:
    return model(*batch[0], **batch[1])


def _stand_in_loss(model: nn.Module, batch: Arguments) -> torch.Tensor:
    output = _call(model, batch)
    own = own_loss(output)
    parts = [part for part in tensors_in(output if own is None else own) if part.requires_grad]
    if not parts:
        raise UsageError("No output depends on a trainable weight. Time it with --inference.")
    terms = (part.float().square().mean() if part.dim() else part for part in parts)
    return sum(terms, start=next(terms))


def _batch_size(arguments: Arguments) -> int | None:
    """The length of the first input: a tensor's first axis, or a detector's list of images."""
    for value in (*arguments[0], *arguments[1].values()):
        for tensor in tensors_in(value):
            if _is_list_of_images(value):
                return len(value)
            if tensor.dim() and len(tensor):
                return len(tensor)
    return None


def _is_list_of_images(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(
        isinstance(item, torch.Tensor) and item.dim() == 3 and len(item) in (1, 3) for item in value
    )


def _resized(arguments: Arguments, size: int, wanted: int) -> Arguments:
    """Repeats or drops samples, in everything that is as long as the batch."""
    picks = [index % size for index in range(wanted)]
    args, kwargs = arguments
    listed = any(map(_is_list_of_images, (*args, *kwargs.values())))

    def rows(leaf: Any) -> Any:
        batched = isinstance(leaf, torch.Tensor) and leaf.dim() and len(leaf) == size
        return leaf[picks] if batched else leaf

    def resize(value: Any) -> Any:
        if not listed:
            return mapped(rows, value, is_movable)
        batched = isinstance(value, list) and len(value) == size
        return [value[i] for i in picks] if batched else value

    return tuple(map(resize, args)), {key: resize(value) for key, value in kwargs.items()}
