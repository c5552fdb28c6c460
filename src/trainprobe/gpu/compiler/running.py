"""Runs Inductor's programs on the virtual GPU: their buffers, workspaces and kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from trainprobe.gpu.compiler import graphs
from trainprobe.gpu.compiler.programs import (
    Compiled,
    Drop,
    Fused,
    Library,
    Named,
    Program,
    Reuse,
    Share,
    Take,
)
from trainprobe.gpu.compiler.traces import Form
from trainprobe.gpu.device import backend, execute, host, plans, workspace
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import as_bytes, new_storage, storage_of
from trainprobe.gpu.nested import each, leaves

_plans: dict[str, plans.CallPlan | None] = {}


class Graph(torch.autograd.Function):
    """One compiled graph, which autograd sees as a single node."""

    @staticmethod
    def forward(ctx: Any, compiled: Compiled, is_graphed: bool, *inputs: torch.Tensor) -> Any:
        ctx.compiled, ctx.is_graphed, count = compiled, is_graphed, len(compiled.differentiable)
        storages = [storage_of(tensor) for tensor in inputs]
        with graphs.tree(is_graphed, inputs):
            results = run(compiled.forward, storages)
        named = compiled.forward.outputs
        outputs = tuple(map(_tensor, named[:count], results))
        ctx.save_for_backward(*map(_saved, results[count:]))
        fixed = (
            t for t, varies in zip(outputs, compiled.differentiable, strict=True) if not varies
        )
        ctx.mark_non_differentiable(*fixed)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        compiled: Compiled = ctx.compiled
        assert compiled.backward is not None
        storages = [None if t is None else storage_of(t) for t in ctx.saved_tensors]
        ctx.maybe_clear_saved_tensors()  # each is freed after its last use, as in compiled code
        tangents = [
            g for g, varies in zip(gradients, compiled.differentiable, strict=True) if varies
        ]
        storages += list(map(_tangent, tangents, compiled.backward.inputs[len(storages) :]))
        with graphs.tree(ctx.is_graphed):
            results = run(compiled.backward, storages)
        return None, None, *map(_tensor, compiled.backward.outputs, results)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(Form.of(tensor).over(storage_of(tensor)) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def together(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Stand-ins whose gradients are all handed on at once, as one graph's would be."""
    trained = [tensor for tensor in inputs if tensor.requires_grad and not tensor.is_cpu]
    gated = dict(zip(map(id, trained), _Gate.apply(*trained) if trained else (), strict=True))
    return [gated.get(id(tensor), tensor) for tensor in inputs]


def _tensor(named: Named | None, storage: Any) -> torch.Tensor | None:
    return None if named is None else named.form.over(storage)


def _saved(storage: Any) -> torch.Tensor | None:
    return as_bytes(storage) if hasattr(storage, "buffer") else None


def _tangent(gradient: torch.Tensor | None, expected: Named) -> Any:
    """A gradient that is missing is made of zeros, and one in another layout is copied."""
    form = expected.form
    if gradient is None:
        return storage_of(form.empty(backend.DEVICE).zero_())
    pairs = zip(form.shape, form.stride, gradient.stride(), strict=False)
    if any(size > 1 and wanted != found for size, wanted, found in pairs):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
    return storage_of(gradient)


@backend.timed
def run(program: Program, storages: list[Any]) -> list[Any]:
    """The storages of its outputs. It empties `storages`, so that it can free them."""
    memory = {named.name: storages.pop(0) for named in program.inputs}
    for step in program.steps:
        match step:
            case Take(name, form):
                memory[name] = _new(form)
            case Drop(name):
                memory.pop(name, None)
            case Share(name, source):
                memory[name] = memory.get(source)
            case Reuse(name, source, form) if _size(memory.get(source)) >= form.nbytes:
                memory[name] = memory[source]
            case Reuse(name, source, form):  # the sizes were equal only for the analysed shapes
                memory[name] = _new(form)
            case Fused(nbytes, elements, reduces):
                card.note("trainprobe::fused", bytes=nbytes, elements=elements, reduces=reduces)
            case Library():
                _call(step)
    return [named and _output(named, memory) for named in program.outputs]


def _output(named: Named, memory: dict[str, Any]) -> Any:
    storage = memory.get(named.name)
    return _new(named.form) if storage is None else storage  # a constant of the graph


def _size(storage: Any) -> int:
    return storage.buffer.nbytes if hasattr(storage, "buffer") else 0


def _new(form: Form) -> Any:
    storage = new_storage(form.nbytes)
    storage.buffer.node = None
    return storage


def _call(step: Library) -> None:
    if (key := repr(step)) not in _plans:
        _plans[key] = _plan(step)
    if (plan := _plans[key]) is None:
        card.note("trainprobe::fused", bytes=step.nbytes, elements=0, reduces=False)
        return
    execute.allocate(plan, [])
    for layer in plan.scratch.elastic if plan.scratch else ():
        workspace.borrow(layer)


def _plan(step: Library) -> plans.CallPlan | None:
    """The eager operator's time and hidden buffers. The program has taken its outputs already."""
    if (op := backend.find(step.operator)) is None:
        return None
    known = plans.operation(op)
    with host.plain_torch():
        args, kwargs = each(Form, lambda form: form.empty("meta"), (tuple(step.args), step.kwargs))
        try:
            given, result = plans.on_meta(known, args, kwargs)
        except (RuntimeError, TypeError):  # Inductor calls it in a way of its own
            return None
        tensors = leaves(torch.Tensor, (args, kwargs))
        plan = plans.make_plan(known, known.named(args, kwargs), tensors, given, result)
    return dataclasses.replace(plan, outputs=[], resized=[])
