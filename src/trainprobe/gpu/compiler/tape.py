"""Writes down a region's operators, which meanwhile run at no cost in memory or time.

The program's Python, its shapes and its values are thus those of an eager run. When the tape
ends, the tensors that are still alive are its outputs, and take over real memory and gradients.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from trainprobe.gpu.compiler.traces import Call, Form, Input, Slot, Trace
from trainprobe.gpu.device import host, plans
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Ledger
from trainprobe.gpu.device.tensors import buffer_of, storage_of
from trainprobe.gpu.nested import each, leaves

_autograd: Any = torch._C._autograd
_unaccounted = Ledger(0, 0, capped=False)
_unaccounted.allocator.place(1 << 46)  # its addresses are not to be mistaken for real ones


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.given: list[torch.Tensor] = []
        self._inputs: list[Input] = []
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # slots, by id
        self._made: dict[int, tuple[weakref.ref[Any], int]] = {}  # storages, and their first slot
        self._changed: dict[int, torch.Tensor] = {}  # inputs that are outputs too
        self._parts: list[Any] = []  # from split() and its kin
        self._count = 0

    def record(self, op: Any, args: Any, kwargs: Any, checkpoint: int, policy: str) -> Any:
        written = self._written(op, args, kwargs)
        if torch.is_grad_enabled() and any(t.requires_grad for t in leaves(torch.Tensor, args)):
            for tensor in written:
                self._change(tensor if tensor._base is None else tensor._base)
        plain = each((torch.Tensor, torch.device, torch.Generator), self._plain, (args, kwargs))
        with free_of_charge():
            result = op(*args, **kwargs)
        found = leaves(torch.Tensor, tuple(result) if isinstance(result, tuple) else result)
        forms, grad = tuple(map(Form.of, found)), torch.is_grad_enabled()
        self.calls.append(
            Call(op.name(), plain[0], plain[1], forms, self._count, grad, checkpoint, policy)
        )
        for tensor in found:
            if not any(tensor is target for target in written):
                self._note(tensor, is_new=not op.is_view)
            self._count += 1
        return result

    def has_made(self, tensor: torch.Tensor) -> bool:
        return _find(self._made, storage_of(tensor)) is not None

    def finish(self) -> tuple[Trace, list[torch.Tensor]]:
        """The trace, and its outputs as the program holds them."""
        outputs = dict(self._changed)
        for reference, slot in self._known.values():
            tensor = reference()
            if tensor is None or slot < 0 or not tensor.requires_grad:
                continue
            if tensor._base is None and self.has_made(tensor):
                outputs[slot] = tensor
            elif tensor._base is not None and self.has_made(tensor):
                # Autograd lets a view follow its base to a new history, unless it is a later part.
                _autograd._set_creation_meta(tensor, _autograd.CreationMeta.DEFAULT)
                self._parts += [tensor] if tensor.output_nr else []
        covered = {id(storage_of(tensor)) for tensor in outputs.values()}
        forms = {c.first + n: form for c in self.calls for n, form in enumerate(c.results)}
        for key, (reference, slot) in self._made.items():
            if key not in covered and (storage := reference()) is not None:
                outputs[slot] = forms[slot].over(storage)
        slots = tuple(sorted(outputs))
        return Trace(tuple(self._inputs), tuple(self.calls), slots), [outputs[s] for s in slots]

    def adopt(self, tensors: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        """Give the program's tensors their results' memory and history, but not their values."""
        taken: set[int] = set()
        for tensor, result in zip(tensors, results, strict=True):
            old, new = buffer_of(tensor), buffer_of(result)
            if old.ledger is _unaccounted and id(new) not in taken:
                taken.add(id(new))
                if new.nbytes >= old.nbytes:
                    new.node, new.index, new.nbytes = old.node, old.index, old.nbytes
                    storage_of(tensor).buffer = new
            if tensor.requires_grad and tensor._base is None:
                tensor.detach_()
            if result.requires_grad:
                _Graft.apply(tensor, result)
        for part in self._parts:
            torch._C._swap_tensor_impl(part, part._view_func(part._base))
        _unaccounted.allocations.clear()

    @staticmethod
    def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        known = plans.operation(op)
        if not op._schema.is_mutable:
            return []
        named = known.named(args, kwargs)
        return leaves(torch.Tensor, [named[name] for name in known.written])

    def _plain(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Slot(self._slot(value))
        return card.device if isinstance(value, torch.device) else None

    def _slot(self, tensor: torch.Tensor) -> int:
        if (slot := _find(self._known, tensor)) is not None:
            return slot
        if (whole := _find(self._made, storage_of(tensor))) is not None:
            return self._alias(tensor, whole)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        self._inputs.append(Input(Form.of(tensor), tensor.requires_grad, is_weight))
        self.given.append(tensor)
        self._known[id(tensor)] = weakref.ref(tensor), -len(self.given)
        return -len(self.given)

    def _alias(self, tensor: torch.Tensor, whole: int) -> int:
        """A tensor that came to share a storage without any operator."""
        form = Form.of(tensor)
        args = Slot(whole), form.shape, form.stride, tensor.storage_offset()
        self.calls.append(Call("aten::as_strided", args, {}, (form,), self._count, False))
        self._note(tensor, is_new=False)
        self._count += 1
        return self._count - 1

    def _note(self, tensor: torch.Tensor, is_new: bool) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), self._count
        storage = storage_of(tensor)
        is_free = buffer_of(tensor).ledger is _unaccounted
        if is_new and is_free and _find(self._made, storage) is None:
            self._made[id(storage)] = weakref.ref(storage), self._count

    def _change(self, tensor: torch.Tensor) -> None:
        """Keep an input's history from before it is written, which autograd is about to replace."""
        slot = _find(self._known, tensor)
        if self.has_made(tensor) or slot in self._changed:
            return
        slot = self._slot(tensor)
        self._inputs[-slot - 1] = self._inputs[-slot - 1]._replace(is_copied=True)
        self._changed[slot] = tensor
        with with_autograd():
            self.given[-slot - 1] = _Twin.apply(tensor)


def _find(table: dict[int, tuple[Any, int]], key: Any) -> int | None:
    reference, slot = table.get(id(key), (None, None))
    return slot if reference is not None and reference() is key else None


class _Twin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return Form.of(tensor).over(storage_of(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, gradient


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Out of whatever kernel, mode or autocast region this thread is in."""
    inference = torch.is_inference_mode_enabled()
    mode = torch.inference_mode if inference else torch.enable_grad
    with _disable_current_modes(), host.plain_torch(), mode():
        yield


@contextlib.contextmanager
def free_of_charge() -> Iterator[None]:
    apart: dict[str, Any] = {
        "ledger": _unaccounted,
        "sequence": [],
        "_blas": {},
        "workspaces": {},
        "on_wait": lambda: None,
    }
    real = {name: getattr(card, name) for name in apart}
    _unaccounted.where = card.ledger.where
    _set_on_card(apart)
    try:
        yield
    finally:
        _set_on_card(real)


def _set_on_card(state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(card, name, value)
