"""Carries Inductor's decisions over to other sizes, as a graph with dynamic shapes does."""

import math
from collections.abc import Iterator
from typing import Any

from trainprobe.gpu.compiler.programs import Compiled, Fused, Library, Named, Program, Reuse, Take
from trainprobe.gpu.compiler.traces import Call, Form, Trace
from trainprobe.gpu.nested import each

_ALIGNMENT = 8  # elements, to which Inductor pads a product's operands


def rescaled(compiled: Compiled, old: Trace, new: Trace) -> Compiled | None:
    """None where two sizes that were equal have parted, since buffers could then follow either."""
    sizes = {1: 1}
    for before, after in zip(_sizes(old), _sizes(new), strict=True):
        if sizes.setdefault(before, after) != after or (after <= 1 and before != after):
            return None
    pairs = zip(old.calls, new.calls, strict=True)
    scale = _Scale(sizes, {_options(a.args): _options(b.args) for a, b in pairs if _is_ours(a)})
    backward = compiled.backward and scale.program(compiled.backward)
    return compiled._replace(forward=scale.program(compiled.forward), backward=backward)


def _is_ours(call: Call | Library) -> bool:
    """A stand-in's operator, whose time depends on the numbers after its tensors."""
    return call.operator.startswith("trainprobe::")


def _options(args: Any) -> tuple[Any, ...]:
    return tuple(each for each in args if isinstance(each, int | float))


def _sizes(trace: Trace) -> Iterator[int]:
    for given in trace.inputs:
        yield from given.form.shape
    for call in trace.calls:
        for form in call.results:
            yield from form.shape


class _Scale:
    def __init__(self, sizes: dict[int, int], options: dict[Any, Any]) -> None:
        self._options = options
        pairs = sorted(sizes.items(), key=lambda pair: pair[0] != pair[1])
        products = {a * b: c * d for a, c in pairs for b, d in pairs if a != c}
        padded = {a + -a % _ALIGNMENT: b + -b % _ALIGNMENT for a, b in pairs}
        self._sizes = products | padded | sizes

    def program(self, program: Program) -> Program:
        inputs, outputs = each(Named, self._part, (program.inputs, program.outputs))
        return Program(inputs, list(map(self._part, program.steps)), outputs)

    def _part(self, part: Any) -> Any:
        if isinstance(part, Named | Take | Reuse):
            return part._replace(form=self._form(part.form))
        if isinstance(part, Library):
            args, kwargs = each(Form, self._form, (part.args, part.kwargs))
            if _is_ours(part) and (options := self._options.get(_options(args))):
                args = [*args[: -len(options)], *options]
            return part._replace(args=args, kwargs=kwargs)
        if isinstance(part, Fused):
            operands = tuple(map(self._form, part.operands))
            before, after = (sum(form.nbytes for form in f) for f in (part.operands, operands))
            ratio = after / before if before else 1
            nbytes, elements = round(part.nbytes * ratio), round(part.elements * ratio)
            return Fused(nbytes, elements, part.reduces, operands)
        return part

    def _form(self, form: Form) -> Form:
        shape = tuple(self._sizes.get(size, size) for size in form.shape)
        if shape == form.shape:
            return form
        order = sorted(range(len(shape)), key=lambda axis: (form.stride[axis], -axis))
        stored = [axis for axis in order if form.stride[axis]]
        steps = {axis: math.prod(shape[a] for a in stored[:n]) for n, axis in enumerate(stored)}
        return Form(shape, tuple(steps.get(axis, 0) for axis in range(len(shape))), form.dtype)
