"""Plans: what a call allocates and returns, worked out once for each distinct signature."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device.backend import Op
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import Layout
from trainprobe.gpu.operators import kinds, scratch, shapes
from trainprobe.records.activity import Operator

_Tensor = torch.Tensor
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
    scratch: scratch.Scratch | None
    elements: int  # of the largest tensor involved
    opaque: bool  # too costly to compute for the sake of a value
    heavy: bool  # computing it from guessed inputs would be no better than a guess
    random: bool


@dataclass
class Operation:
    """An operator, with its plans."""

    op: Op
    name: str
    names: list[str]
    written: set[str]
    numbers: list[int]  # positions where torch passes a number but would not take one back
    floats_shape: bool  # whether a float argument can change the output's shape
    plans: dict[Any, CallPlan] = field(default_factory=dict)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by its name, defaults included."""
        defaults = {a.name: a.default_value for a in self.op._schema.arguments}
        return defaults | dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def operation(op: Op) -> Operation:
    schema = op._schema
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
    tensors = [i for i, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]
    return Operation(
        op,
        schema.name,
        [a.name for a in schema.arguments],
        written | kinds.UNDECLARED_WRITES.get(schema.name, set()),
        [] if takes_numbers else tensors,
        "range" in schema.name or not schema.name.startswith("aten::"),
    )


def signature(values: Iterable[Any], tensors: list[torch.Tensor], floats: bool) -> tuple[Any, ...]:
    """All that a plan depends on. Collects the tensors on the way."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, _Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype, value.is_cpu))
        elif kind is list or kind is tuple:
            key.append(signature(value, tensors, floats))
        elif kind is float:
            key.append((float, value if floats else value == 0))
        else:
            key.append(kind if isinstance(value, torch._C.Generator) else (kind, value))
    return tuple(key)


def each(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to every `kind` in it, in order."""
    if isinstance(value, kind):
        return change(value)
    container = type(value)
    if container is list or container is tuple:
        return container([each(kind, change, item) for item in value])
    if container is dict:
        return {name: each(kind, change, item) for name, item in value.items()}
    return value


def check_devices(operation: Operation, named: dict[str, Any]) -> None:
    """Like CUDA, take nothing from the CPU but scalars and indices."""
    for name, value in named.items():
        if name in kinds.MAY_BE_ON_CPU or operation.name in kinds.COPIES:
            continue
        for item in value if isinstance(value, list) else [value]:
            on_cpu = isinstance(item, _Tensor) and item.is_cpu
            if on_cpu and item.numel() and (item.dim() or name in operation.written):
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
    rule = shapes.rule_for(operation.name, operation.op._overloadname)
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

    template = each(_Tensor, place, _plain(result))
    written = _written_positions(operation, named)
    layouts = {i: Layout.of(given[i]) for i in written}
    description = Operator(
        operation.name,
        each(_Tensor, lambda tensor: Layout.of(tensor).spec(), _describable(named)),
        tuple(layout.spec() for layout in outputs),
        tuple(layout.spec() for layout in layouts.values()),
    )
    card.operators.append(description)
    sizes = [t.numel() for t in given] + [o.nbytes // o.dtype.itemsize for o in outputs]
    return CallPlan(
        operation.op,
        operation.name,
        len(card.operators) - 1,
        outputs,
        template,
        written,
        [(i, layout) for i, layout in layouts.items() if layout.shape != tensors[i].shape],
        scratch.needed(description),
        max(sizes, default=0),
        kinds.is_opaque(description, sum(sizes)),
        kinds.is_heavy(operation.name),
        torch.Tag.nondeterministic_seeded in operation.op.tags,
    )


def _written_positions(operation: Operation, named: dict[str, Any]) -> list[int]:
    positions: list[int] = []
    seen: list[torch.Tensor] = []
    for name, value in named.items():
        before = len(seen)
        each(_Tensor, seen.append, value)
        if name in operation.written:
            positions.extend(range(before, len(seen)))
    return positions


def _plain(result: Any) -> Any:
    return tuple(result) if isinstance(result, tuple) else result


def _describable(value: Any) -> Any:
    """Records are read without torch, so its dtypes, devices and generators become text."""
    if isinstance(value, dict):
        return {name: _describable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describable(item) for item in value]
    return value if isinstance(value, _Tensor | int | float | str | None) else str(value)
