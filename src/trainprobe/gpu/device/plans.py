"""Plans: what a call allocates and returns, worked out once for each distinct signature."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device.backend import Op
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import Layout
from trainprobe.gpu.nested import each, leaves
from trainprobe.gpu.operators.registry import Rules, rules_for
from trainprobe.gpu.operators.scratch import Scratch
from trainprobe.records.activity import Operator

_Tensor = torch.Tensor
_Generator = torch._C.Generator
_MAY_BE_ON_CPU = {"indices", "scalars", "input_lengths", "target_lengths", "batch_sizes"}
_AFFORDABLE_ELEMENTS = 1 << 18  # in all the tensors of a heavy call
_DEVICE_MISMATCH = (
    "Expected all tensors to be on the same device, but found at least two devices, "
    "{} and cpu! (when checking argument {} of {})"
)


class New(NamedTuple):
    """In a result: the call's nth new tensor."""

    position: int


class Given(NamedTuple):
    """In a result: the call's nth tensor argument."""

    position: int


@dataclass(slots=True)
class CallPlan:
    op: Op
    name: str
    index: int  # into card.operators
    outputs: list[Layout]
    result: Any  # the return value, with New and Given in place of tensors
    written: list[int]  # positions among the tensor arguments
    resized: list[tuple[int, Layout]]  # out= arguments that have the wrong shape
    scratch: Scratch | None
    elements: int  # of the largest tensor involved
    opaque: bool  # too costly to compute for the sake of a value
    rules: Rules
    random: bool
    # What every call would otherwise work out again:
    scalar: bool  # it returns a float with no dimensions
    integral: bool  # it gives integers or truth values, and no floats
    needs_exact: bool  # it is not worth computing from guesses
    blends: bool  # it mixes floats in place, so that guesses give just another guess
    tensors_lead: bool  # its tensors are its first arguments, and none is in a list
    returns_outputs: bool  # its result is the tuple of its new tensors


@dataclass
class Operation:
    """An operator, with its plans."""

    op: Op
    name: str
    names: list[str]
    written: set[str]
    numbers: list[int]  # positions where torch passes a number but would not take one back
    rules: Rules
    plans: dict[Any, CallPlan] = field(default_factory=dict)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by its name, defaults included."""
        defaults = {a.name: a.default_value for a in self.op._schema.arguments}
        return defaults | dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def operation(op: Op) -> Operation:
    schema, rules = op._schema, rules_for(op._schema.name)
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
    tensors = [i for i, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]
    return Operation(
        op,
        schema.name,
        [a.name for a in schema.arguments],
        written.union(rules.writes),
        [] if takes_numbers else tensors,
        rules,
    )


def signature(values: Iterable[Any], tensors: list[torch.Tensor], floats: bool) -> tuple[Any, ...]:
    """All that a plan depends on. Collects the tensors on the way."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif kind is float:
            key.append((float, value if floats else value == 0))
        elif kind is list or kind is tuple:
            key.append(signature(value, tensors, floats))
        elif kind is _Tensor or isinstance(value, _Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype, value.is_cpu))
        else:
            key.append(kind if _Generator in kind.__mro__ else (kind, value))
    return tuple(key)


def check_devices(operation: Operation, named: dict[str, Any]) -> None:
    """Like CUDA, take nothing from the CPU but scalars and indices."""
    for name, value in named.items():
        if name in _MAY_BE_ON_CPU or operation.rules.takes_cpu:
            continue
        for item in leaves(_Tensor, value):
            if item.is_cpu and item.numel() and (item.dim() or name in operation.written):
                raise RuntimeError(_DEVICE_MISMATCH.format(card.device, name, operation.name))


def on_meta(operation: Operation, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], Any]:
    """Run the call without data. Returns its tensor arguments, as it left them, and its result."""
    given: list[torch.Tensor] = []

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        shape, stride = tensor.shape, tensor.stride()
        given.append(torch.empty_strided(shape, stride, dtype=tensor.dtype, device="meta"))
        return given[-1]

    args, kwargs = each(_Tensor, stand_in, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    rule = None if operation.op._overloadname.endswith("out") else operation.rules.shape
    result = rule(operation.named(args, kwargs)) if rule else NotImplemented
    return given, operation.op(*args, **kwargs) if result is NotImplemented else result


def make_plan(
    operation: Operation,
    named: dict[str, Any],
    tensors: list[torch.Tensor],
    given: list[torch.Tensor],
    result: Any,
) -> CallPlan:
    """The plan for a call that gave `result` from `given`, the stand-ins for `tensors`."""
    positions = {id(tensor): i for i, tensor in enumerate(given)}
    outputs: list[Layout] = []

    def place(tensor: torch.Tensor) -> New | Given:
        if operation.written and id(tensor) in positions:
            return Given(positions[id(tensor)])
        outputs.append(Layout.of(tensor))
        return New(len(outputs) - 1)

    template = each(_Tensor, place, tuple(result) if isinstance(result, tuple) else result)
    owners = [name for name, value in named.items() for _ in leaves(_Tensor, value)]
    written = [i for i, name in enumerate(owners) if name in operation.written]
    layouts = {i: Layout.of(given[i]) for i in written}
    description = Operator(
        operation.name,
        {name: _describe(value) for name, value in named.items()},
        tuple(layout.spec() for layout in outputs),
        tuple(layout.spec() for layout in layouts.values()),
    )
    # Where values decide a shape each call gets a plan, and replay compares calls by their index.
    is_repeated = torch.Tag.dynamic_output_shape in operation.op.tags
    index = card.add(description, (repr(description),) if is_repeated else None)
    sizes = [t.numel() for t in given] + [o.nbytes // o.dtype.itemsize for o in outputs]
    rules = operation.rules
    scratch = rules.scratch(description) if rules.scratch else None
    large = rules.heavy and sum(sizes) > _AFFORDABLE_ELEMENTS
    scalar = bool(outputs) and not outputs[0].shape and outputs[0].dtype.is_floating_point
    positional = [named[a.name] for a in operation.op._schema.arguments if not a.kwarg_only]
    return CallPlan(
        operation.op,
        operation.name,
        index,
        outputs,
        template,
        written,
        [(i, layout) for i, layout in layouts.items() if layout.shape != tensors[i].shape],
        None if scratch == Scratch() else scratch,
        max(sizes, default=0),
        rules.opaque(description) if rules.opaque and outputs else large,
        rules,
        torch.Tag.nondeterministic_seeded in operation.op.tags,
        scalar,
        not any(layout.dtype.is_floating_point for layout in (*outputs, *layouts.values())),
        rules.heavy or (rules.loss and scalar),
        rules.blends and all(tensor.is_floating_point() for tensor in tensors),
        sum(isinstance(value, _Tensor) for value in positional[: len(tensors)]) == len(tensors),
        type(template) is tuple and [type(part) for part in template] == [New] * len(outputs),
    )


def _describe(value: Any) -> Any:
    """Records are read without torch, so its dtypes, devices and generators become text."""
    if isinstance(value, _Tensor):
        return Layout.of(value).spec()
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)
