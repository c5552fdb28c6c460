"""What Inductor makes of a trace, as plain data: the steps of the code that it would generate."""

from typing import Any, NamedTuple

from trainprobe.gpu.compiler.traces import Form


class Take(NamedTuple):
    name: str
    form: Form


class Share(NamedTuple):
    """Another name for the same memory."""

    name: str
    source: str


class Reuse(NamedTuple):
    """A new buffer takes over the memory of one that has the same size."""

    name: str
    source: str
    form: Form


class Drop(NamedTuple):
    name: str


class Fused(NamedTuple):
    """A generated kernel."""

    nbytes: int
    elements: int
    reduces: bool
    operands: tuple[Form, ...]


class Library(NamedTuple):
    """A call of cuBLAS, cuDNN or one of torch's own kernels, with a Form for each tensor."""

    operator: str
    args: Any
    kwargs: Any
    nbytes: int


Step = Take | Share | Reuse | Drop | Fused | Library


class Named(NamedTuple):
    name: str
    form: Form


class Program(NamedTuple):
    inputs: list[Named]
    steps: list[Step]
    outputs: list[Named | None]


class Compiled(NamedTuple):
    """Forward gives the trace's outputs, then what is saved. Backward takes that, then tangents."""

    forward: Program
    backward: Program | None
    differentiable: list[bool]  # for each of the trace's outputs


class Settings(NamedTuple):
    """What else decides the result. Options are listed only where they are not the default."""

    inductor: tuple[tuple[str, Any], ...] = ()
    partitioner: tuple[tuple[str, Any], ...] = ()
    tf32: bool = False
