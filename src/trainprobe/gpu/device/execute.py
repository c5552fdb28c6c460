"""Carries out one operator on the virtual GPU: plan it, allocate for it, note its values."""

from typing import Any

import torch

from trainprobe.gpu.device import ends, host, plans, recipes, values, workspace
from trainprobe.gpu.device.backend import Op, on_cpu_kernel, reads_values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Held
from trainprobe.gpu.device.plans import CallPlan, Given, New, Operation
from trainprobe.gpu.device.tensors import (
    Layout,
    as_bytes,
    buffer_of,
    new_storage,
    new_tensor,
    point,
    storage_of,
)
from trainprobe.gpu.nested import each
from trainprobe.gpu.operators.scratch import Scratch

_NUMBERS = frozenset((bool, int, float, complex))


def execute(op: Op, *args: Any, **kwargs: Any) -> Any:
    if op.is_view:
        return on_cpu_kernel(op, *args, **kwargs)
    return run(plans.operation(op), args, kwargs)


def run(known: Operation, args: Any, kwargs: Any) -> Any:
    for position in known.numbers:
        if position < len(args) and type(args[position]) in _NUMBERS:
            number = torch.tensor(args[position], device="cpu")
            args = (*args[:position], number, *args[position + 1 :])
    tensors: list[torch.Tensor] = []
    floats = known.rules.floats_shape
    key: Any = plans.signature(args, tensors, floats), torch.get_default_dtype()
    if kwargs:
        key = key, tuple(kwargs), plans.signature(kwargs.values(), tensors, floats)
    plan = known.plans.get(key)
    if plan is None:
        named = known.named(args, kwargs)
        plans.check_devices(known, named)
        try:
            with host.plain_torch():
                given, result = plans.on_meta(known, args, kwargs)
        except Exception as error:
            host.raise_if_ours(error, known.name)
            if not _needs_values(known, error):
                raise error.with_traceback(None) from None
            return _execute_on_values(known, args, kwargs, tensors)
        plan = known.plans[key] = plans.make_plan(known, named, tensors, given, result)
    outputs = allocate(plan, tensors)
    recipes.record(plan, args, kwargs, tensors, outputs)
    return outputs[0] if type(plan.result) is New else _assemble(plan, tensors, outputs)


def resize(tensor: torch.Tensor, layout: Layout) -> None:
    """Give a tensor a new shape, in a larger storage if it needs one."""
    offset = int(tensor.storage_offset())
    needed = layout.nbytes + offset * layout.dtype.itemsize if layout.nbytes else 0
    old, storage = buffer_of(tensor), storage_of(tensor)
    if needed > old.nbytes:
        storage = new_storage(needed)
        if old.nbytes:
            move_contents(storage_of(tensor), storage)
    point(tensor, storage, offset, layout.shape, layout.stride)


def move_contents(source: Any, target: Any) -> None:
    """Copy as many bytes as both storages have."""
    count = min(source.buffer.nbytes, target.buffer.nbytes)
    with torch._C._AutoDispatchBelowAutograd():
        as_bytes(target)[:count].copy_(as_bytes(source)[:count])


def allocate(plan: CallPlan, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    card.sequence.append(plan.index)
    for position, layout in plan.resized:
        resize(tensors[position], layout)
    if plan.scratch is None:
        return list(map(new_tensor, plan.outputs))
    return _allocate_with_scratch(plan, plan.scratch)


def _allocate_with_scratch(plan: CallPlan, scratch: Scratch) -> list[torch.Tensor]:
    ledger, stream = card.ledger, card.thread.stream
    held: list[Held] = []
    try:
        held.extend(ledger.take(size, stream) for size in scratch.copies if size)
        outputs = []
        for position, layout in enumerate(plan.outputs):
            outputs.append(new_tensor(layout))
            if position < len(scratch.elastic):
                workspace.borrow(scratch.elastic[position])
        held.extend(ledger.take(size, stream, "workspace") for size in scratch.workspaces if size)
        if scratch.blas:
            card.use_blas()
        if scratch.by_card and (size := scratch.by_card(card.gpu)):
            held.append(ledger.take(size, stream, "workspace"))
        return outputs
    finally:
        for block in held:
            ledger.give_back(block)


def _assemble(plan: CallPlan, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
    result = plan.result
    if type(result) is New:
        return outputs[0]
    if type(result) is Given:
        return tensors[result.position]
    if plan.returns_outputs:
        return tuple(outputs)

    def fill(place: New | Given) -> torch.Tensor:
        return (outputs if isinstance(place, New) else tensors)[place.position]

    return each((New, Given), fill, result)


def _needs_values(known: Operation, error: Exception) -> bool:
    """Whether a meta kernel failed for want of data, rather than for the program's mistake."""
    return (
        isinstance(error, NotImplementedError)
        or not (known.name.startswith("aten::") or known.rules.shape)
        or reads_values(known.op)
        or "meta" in str(error).lower()
    )


def _execute_on_values(known: Operation, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
    """Learn the shapes of the outputs by computing them."""
    if not card.real and any(tensor.numel() > 8 * values.LIMIT for tensor in tensors):
        raise card.refuse(f"{known.name} has no shape rule, and is too large to run on the CPU")
    read = [values.read(tensor) for tensor in tensors]
    given = [tensor.clone() if known.written else tensor for tensor, _ in read]
    exact = all(flag for _, flag in read)
    supply = iter(given)
    host_args, host_kwargs = each(torch.Tensor, lambda tensor: next(supply), (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = torch.device("cpu")
    extreme = known.rules.extreme if ends.moves(tensors) and not known.written else None
    try:
        with host.plain_torch():
            if extreme:
                result = extreme(known.op, host_args, host_kwargs, ends.selected)
            else:
                result = known.op(*host_args, **host_kwargs)
    except NotImplementedError:
        raise card.refuse(f"{known.name} has neither a fake kernel nor a CPU kernel") from None
    if not exact:
        card.guessed("branch" if isinstance(result, bool | int) else "shape", known.name)
    card.synchronize()
    plan = plans.make_plan(known, known.named(args, kwargs), tensors, given, result)
    outputs = allocate(plan, tensors)
    found = [torch.empty(0, device="cpu")] * len(outputs)
    host.collect(plan.result, result, found)
    for output, computed in zip(outputs, found, strict=True):
        values.assign(output, computed.clone(), exact)
        if known.rules.extreme and not exact:
            buffer_of(output).node.origin = ends.Origin.PLACED
    for position in plan.written:
        execute(torch.ops.aten.copy_.default, tensors[position], given[position])
    return _assemble(plan, tensors, outputs)
