"""The trial that repeats a run, and names the operator where values stopped being finite.

Each flawed tensor remembers where its flaw began, so the infinity in an attention mask is not
blamed for a NaN that has nothing to do with it.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from trainprobe.records.check_trials import Origin, Trace
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import tensors
from trainprobe.worker.tasks.check.census import flawed_loss
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.values import dtype_name, flaw

_SLACK = 64  # backward passes; accumulation and run-to-run noise both blur the exact one
_OVERFLOW = " fp16 overflows above 65,504: use bf16, or keep that layer in fp32."


def trace(trial: Trial[Trace], channel: Channel) -> Record[Origin]:
    session = Session(trial, channel)
    tracer = _Tracer(session)
    record = session.run(tracer)
    session.hooks.thread.busy = True
    loss = flawed_loss()
    session.finish(tracer.last_output if loss is None else tracer.origin_of(loss), record)


class _Source(NamedTuple):
    kind: str
    sentence: str
    is_data: bool = False  # and has not reached a module yet


class _Mode(TorchFunctionMode):
    def __init__(self, around: Callable[..., Any]) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func, args, kwargs or {})


class _Tracer(Listener):
    def __init__(self, session: Session[Trace]) -> None:
        self.last_output: Origin | None = None
        self._session = session
        self._hooks = session.hooks
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        self._in_backward: Origin | None = None
        self._weights: dict[int, str] = {}
        # A mode cannot be entered from within the program's own contexts, so it waits idle.
        _Mode(self._around).__enter__()

    @property
    def _active(self) -> bool:
        return self._hooks.backwards >= self._session.settings.trace_from - 1

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if self._active:
            self._weights |= {id(weight): name for name, weight in model.named_parameters()}

    def returned(self, module: nn.Module, output: Any) -> None:
        if self._active and len(self._hooks.places.calls.names) == 1 and not self.last_output:
            flawed = (t for t in tensors(output).values() if flaw(t) == "NaN")
            self.last_output = next(filter(None, map(self.origin_of, flawed)), None)

    def backward_began(self, loss: torch.Tensor | None) -> None:
        if loss is not None and flaw(loss):
            self._session.finish(self.origin_of(loss))
        if self._hooks.backwards > self._session.settings.trace_from + _SLACK:
            self._session.finish(self.last_output)

    def stepping(self, optimizer: Optimizer) -> None:
        if self._in_backward and self._hooks.backwards > self._session.settings.trace_from:
            self._session.finish(self._in_backward)
        self._in_backward = None

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        self.stepping(optimizer)

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        source = self._sources.get(tensor.untyped_storage())
        return source and Origin(source.sentence)

    def _around(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if self._hooks.thread.busy or not self._active or name in ("get", "set") or "empty" in name:
            return func(*args, **kwargs)
        # Before the call, which may write to them.
        given = [found for tensor in _plain((args, kwargs)) if (found := self._source(tensor))]
        result = func(*args, **kwargs)
        for tensor in _plain(args[0] if name == "setitem" else result):
            if kind := flaw(tensor):
                self._sources[tensor.untyped_storage()] = self._blame(name, kind, tensor, given)
            if torch.is_grad_enabled() and tensor.grad_fn is not None:
                self._watch_backward(tensor.grad_fn)
        return result

    def _source(self, tensor: torch.Tensor) -> _Source | None:
        if not (kind := flaw(tensor)):
            return None
        in_module = bool(self._hooks.places.calls.names)
        known = self._sources.get(tensor.untyped_storage())
        if known and not (known.is_data and in_module):
            return known
        if weight := self._weights.get(id(tensor)):
            return _Source(kind, f"The weight {weight} already held {kind}.")
        sentence = f"The input data already held {kind}{self._place(' on reaching')}."
        return _Source(kind, sentence, is_data=not in_module)

    def _blame(self, name: str, kind: str, tensor: torch.Tensor, given: list[_Source]) -> _Source:
        if inherited := next((source for source in given if source.kind == kind), None):
            return inherited
        sentence = f"{name} gave {kind}{self._place(' in')}."
        if given:
            return _Source(kind, f"{given[0].sentence} From that, {sentence}")
        hint = _OVERFLOW if kind == "inf" and tensor.dtype == torch.float16 else ""
        return _Source(kind, f"It began where {sentence}{hint}")

    def _place(self, preposition: str) -> str:
        site, module = self._hooks.places.here()
        return (f"{preposition} {module}" if module else "") + (f" at {site}" if site else "")

    def _watch_backward(self, last: Any) -> None:
        """Hook the nodes that this call added to the graph."""
        pending, place = [last], None
        while pending:
            node = pending.pop()
            if node is None or "trainprobe" in node.metadata or hasattr(node, "variable"):
                continue
            node.metadata["trainprobe"] = place = place or self._place(" in")
            node.register_hook(self._backward_hook(node.name(), place))
            pending += [earlier for earlier, _ in node.next_functions]

    def _backward_hook(self, name: str, place: str) -> Callable[[Any, Any], None]:
        def hook(produced: Any, received: Any) -> None:
            flawed = [tensor for tensor in _plain(produced) if flaw(tensor)]
            if flawed and not self._in_backward and not any(map(flaw, _plain(received))):
                kind, dtype = flaw(flawed[0]), flawed[0].dtype
                sentence = f"It began where {name} gave {kind} in {dtype_name(dtype)}, for the call"
                narrow = any(t.dtype == torch.float16 for t in _plain((produced, received)))
                self._in_backward = Origin(f"{sentence}{place}.", narrow)

        return hook


def _plain(value: Any) -> list[torch.Tensor]:
    found = tensors(value).values()
    return [t for t in found if t.layout == torch.strided and not nn.parameter.is_lazy(t)]
