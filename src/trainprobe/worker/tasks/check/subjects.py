"""The models that the program trains, with real calls of them to repeat."""

import contextlib
import inspect
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import mapped, tensors
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.histories import Histories
from trainprobe.worker.tasks.check.values import autocast_dtype

Shapes = dict[str, tuple[int, ...]]

_EXAMPLES = 4
_SHAPES = 256
_LABELS = {
    "labels", "label", "targets", "target", "y", "start_positions", "end_positions",
    "num_items_in_batch", "shift_labels",
}  # fmt: skip


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the positional arguments
    autocast: torch.dtype | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        return tensors(dict(zip(self.names, self.args, strict=True)) | self.kwargs)

    def with_tensors(self, new: Mapping[str, torch.Tensor]) -> "Call":
        supply = iter(new.values())
        args, kwargs = mapped(lambda _: next(supply), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def without_labels(self, model: nn.Module) -> "Call":
        """Leave out the optional arguments that only serve the loss."""
        parameters = _parameters(model)

        def is_label(name: str) -> bool:
            required = name in parameters and parameters[name].default is inspect.Parameter.empty
            return name in _LABELS and not required

        kept = len(self.args)
        while kept > 1 and is_label(self.names[kept - 1]):
            kept -= 1
        kwargs = {name: value for name, value in self.kwargs.items() if not is_label(name)}
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift and self.kwargs.get("labels") is not None and "decoder_input_ids" not in kwargs:
            kwargs["decoder_input_ids"] = shift(self.kwargs["labels"])
        return replace(self, args=self.args[:kept], kwargs=kwargs, names=self.names[:kept])

    def precision(self, kind: str) -> torch.autocast:
        """The call's own autocast. The cache would hold weights from before a load or a step."""
        enabled = self.autocast is not None
        return torch.autocast(kind, self.autocast, enabled=enabled, cache_enabled=False)

    def __call__(self, model: nn.Module) -> Any:
        args, kwargs = mapped(torch.clone, (self.args, self.kwargs))  # models may write to them
        return model(*args, **kwargs)


@dataclass
class Subject:
    model: nn.Module
    label: str = ""
    calls: list[Call] = field(default_factory=list)
    shapes: list[Shapes] = field(default_factory=list)  # of many more calls
    form: tuple[torch.device, torch.dtype] | None = None  # of its first weight, in training

    def put_back(self) -> None:
        """Undo a move or a cast that the program made when it had finished training."""
        weight = next(self.model.parameters())
        if self.form and weight.device != self.form[0]:
            self.model.to(self.form[0])
        if self.form and weight.dtype != self.form[1]:
            self.model.to(self.form[1])

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())


class Subjects(Listener):
    def __init__(self, hooks: Hooks, histories: Histories, kind: str) -> None:
        self.autocast: torch.dtype | None = None  # seen around any module
        self._hooks = hooks
        self._histories = histories
        self._kind = kind
        self._called: dict[int, Subject] = {}
        self._watched: set[type] = set()
        self._variables: dict[int, str] = {}

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        model = census.unwrapped(model)
        if not with_gradients or next(model.parameters(), None) is None:
            return
        if id(model) not in self._called:
            self._called[id(model)] = Subject(model)
            self._variables |= census.variables()
        subject = self._called[id(model)]
        if len(subject.shapes) < _SHAPES:
            call = describe_call(model, args, kwargs, self._kind)
            subject.shapes.append({name: tuple(t.shape) for name, t in call.tensors().items()})
            if len(subject.calls) < _EXAMPLES:
                copies = {name: t.detach().clone() for name, t in call.tensors().items()}
                subject.calls.append(call.with_tensors(copies))
                weight = next(model.parameters())
                subject.form = weight.device, weight.dtype

    def returned(self, module: nn.Module, output: Any) -> None:
        self.autocast = autocast_dtype(self._kind) or self.autocast

    def backward_ended(self) -> None:
        for owner in self._histories.owners.values():
            kind = type(owner)
            if id(owner) not in self._called and kind not in self._watched:
                self._watched.add(kind)
                if kind.forward is not nn.Module.forward:
                    self._hooks.watch_forward(kind)

    def trained(self) -> list[Subject]:
        """The largest first, and without those that are part of another."""
        learning = {key for key, h in self._histories.all.items() if h.learns or h.reached}
        found = [
            subject
            for subject in self._called.values()
            if any(id(weight) in learning for weight in subject.model.parameters())
        ]
        inside = {id(part) for s in found for part in s.model.modules() if part is not s.model}
        found = sorted((s for s in found if id(s.model) not in inside), key=lambda s: -s.size)
        paths = {
            id(part): path
            for label, owner in self._histories.owners.items()
            for path, part in owner.named_modules(prefix=label)
        }
        labels: list[str] = []
        for subject in found:
            name = paths.get(id(subject.model)) or self._variables.get(id(subject.model))
            subject.label = census.unique(name or type(subject.model).__name__, labels)
            labels.append(subject.label)
        return found


def describe_call(model: nn.Module, args: Any, kwargs: Any, kind: str) -> Call:
    positional = [
        name
        for name, parameter in _parameters(model).items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    names = [*positional, *(f"input_{index}" for index in range(len(positional), len(args)))]
    return Call(tuple(args), dict(kwargs), tuple(names[: len(args)]), autocast_dtype(kind))


def signature(model: nn.Module) -> str:
    """The same for the same architecture, in any process."""
    names = " ".join(name for name, _ in model.named_parameters())
    return f"{type(model).__qualname__} {zlib.crc32(names.encode())}"


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without the autocast that Accelerate builds into `forward`."""
    modes = {part: part.training for part in model.modules()}
    attributes = vars(model)
    wrapped = attributes.pop("forward", None) if "_original_forward" in attributes else None
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training
        if wrapped is not None:
            attributes["forward"] = wrapped


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(type(model).forward.__get__(model)).parameters
    except (TypeError, ValueError, AttributeError):  # scripted modules
        return {}
