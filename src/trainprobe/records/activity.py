"""What a watched program did on its device: allocations, phases, loops and operators."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from trainprobe.records.loops import Branch, Data, Loop, Position, Times, no_times
from trainprobe.records.machine import CardUse, HostUse
from trainprobe.records.site import Site

# "inputs" runs from the end of one step to the next forward pass.
Phase = Literal[
    "setup", "inputs", "forward", "backward", "optimizer", "evaluation", "saving",
    "between epochs", "after training",
]  # fmt: skip
Role = Literal["weights", "gradients", "optimizer_state", "workspace", "activations", "other", ""]

# An Operator whose arguments are the `calls` that were skipped, and the `share` of their time.
SKIPPED = "trainprobe::skipped"


@dataclass(slots=True)
class Allocation:
    """One block of the simulated allocator. Ticks count allocations and frees."""

    size: int
    requested: int
    address: int
    stream: int
    born: int
    site: Site | None  # the innermost line of the user's own code
    module: str
    died: int | None = None
    role: Role = ""
    is_optional: bool = False  # a workspace that its kernel can do without

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Several times quicker than by name, and a record holds tens of thousands."""
        return Allocation, _allocation_fields(self)


_allocation_fields = attrgetter(*(each.name for each in fields(Allocation)))


class SegmentChange(NamedTuple):
    """Memory taken from the driver (positive size) or given back."""

    tick: int
    address: int
    size: int
    stream: int


class Reading(NamedTuple):
    """Device memory at one moment, and the peaks since the reading before."""

    allocated: int = 0
    reserved: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    outside: int = 0  # held by this process beyond what is reserved: the context, libraries
    held: int = 0  # like allocated, without the slack that depends on which block was free
    projected: int = 0  # a peak that skipped calls and iterations would have reached
    skips: int = 0  # calls that have been skipped
    tick: int = 0
    operators: int = 0  # how many have run
    clock: float = 0.0  # seconds since the program began, without the time spent watching it
    waited: float = 0.0  # of those, for data loaders


@dataclass(slots=True)
class Span:
    """A stretch of the run in one phase. A long run keeps only those that tell something."""

    phase: Phase
    serial: int  # among all the run's spans
    update: int  # optimizer updates completed when it began
    begin: Reading
    end: Reading
    site: Site | None = None  # where it began
    calls: Sequence[int] = ()  # indexes into Activity.operators
    census: Mapping[str, int] = field(default_factory=dict)  # bytes by role, on real devices
    forwards: int = 0  # calls of models
    ballast: int = 0  # the part of its projected peak that skipped iterations account for
    is_early: bool = True  # part of the run's beginning, which is kept without gaps
    is_later_epoch: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether all of it ran in full, so that its allocations are the real run's."""
        return self.begin.skips == self.end.skips and not self.end.projected


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    itemsize: int


@dataclass(frozen=True)
class Operator:
    """One distinct call. Arguments are named as in the schema, with TensorSpec for tensors."""

    name: str  # such as "aten::convolution"
    arguments: dict[str, Any]
    outputs: tuple[TensorSpec, ...]  # new tensors
    written: tuple[TensorSpec, ...]  # arguments changed in place


@dataclass(frozen=True)
class Guess:
    """A place where the program needed values that the fast path had not computed."""

    kind: Literal["shape", "branch"]
    operator: str
    site: Site | None


@dataclass
class Failure:
    """An out-of-memory error."""

    tried: int
    site: Site | None
    phase: Phase
    update: int  # updates and forward passes completed before it
    forwards: int
    span: int  # a Span's serial
    position: Position


@dataclass
class Decoding:
    """One generation. Calls are indexes into Activity.operators."""

    sequences: int  # beams count one each
    prefill: list[int]
    calls: list[int] = field(default_factory=list)  # from then until the last token begins
    tokens: int = 2  # with the prefill's and the last


@dataclass(eq=False)
class Activity:
    """The findings of the observing task."""

    device: str = ""
    capacity: int = 0
    others: int = 0  # held by other processes on a real device
    versions: dict[str, str] = field(default_factory=dict)
    parameters: int = 0
    optimizers: int = 0  # that were built
    updates: int = 0
    skipped_updates: int = 0  # by GradScaler, after an overflow
    backwards: int = 0
    forwards: int = 0
    batch_size: int | None = None  # of the first training input
    replicas: int = 1  # batches that the ranks work on at once
    epochs: float | None = None  # as a trainer library states it
    evaluations: int | None = None  # that such a library makes while training, in a real run
    saves: int | None = None
    loaded: Reading | None = None  # with the model on the device, before any input
    spans: list[Span] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    data: list[Data] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)  # that always went one way
    position: Position = field(default_factory=Position)  # at the end
    times: Times = field(default_factory=no_times)  # with the iterations that were skipped
    skipped_times: Times = field(default_factory=no_times)  # their part of it
    milestones: list[tuple[float, Position]] = field(default_factory=list)  # by the sum of those
    wall_seconds: dict[str, float] = field(default_factory=dict)  # on this machine, by what for
    paced_seconds: float = 0.0  # of the time limit, that it had used
    saves_seen: int = 0
    stopped_at: Site | None = None
    thinned_from: Position | None = None
    is_count_rough: bool = False  # updates came unevenly in a loop that was then thinned
    has_advanced: bool = False  # the program's counters, over iterations that were skipped
    has_borrowed: bool = False  # what another trial had mapped with `datasets`
    is_in_short_batch: bool = False  # of a thinned loader; a failure there is the program's own
    replayed: int = 0  # calls and batches that were stood in for
    is_surprised: bool = False  # it stopped because a skipped call turned out to be needed
    unsteady: list[Site | None] = field(default_factory=list)  # skipped calls that then changed
    changed: dict[str, str] = field(default_factory=dict)  # what each of Trial.changes met
    warnings: list[str] = field(default_factory=list)
    steps: list[Reading] = field(default_factory=list)  # when the first updates or inferences ended
    samples: int | None = None  # as a Job states it
    cores: int = 1
    host: HostUse | None = None
    # Simulated runs only:
    cards: list[CardUse] = field(default_factory=list)  # if there are several
    allocations: list[Allocation] = field(default_factory=list)
    segments: list[SegmentChange] = field(default_factory=list)
    emptied: list[int] = field(default_factory=list)  # ticks after which the cache was emptied
    allocator_settings: dict[str, Any] = field(default_factory=dict)
    final_segments: list[dict[str, Any]] = field(default_factory=list)  # as in memory_snapshot()
    operators: list[Operator] = field(default_factory=list)
    # matmul_tf32, cudnn_tf32 and cudnn_benchmark, as the program left them
    backend: dict[str, bool] = field(default_factory=dict)
    broadcasts: dict[str, list[bytes]] = field(default_factory=dict)  # for World.broadcasts
    decodings: list[Decoding] = field(default_factory=list)  # the longest, and the latest
    guesses: list[Guess] = field(default_factory=list)
    has_read_guesses: bool = False  # made-up numbers reached the host, if only to be printed
    compiled_calls: int = 0  # operators in the graphs that torch.compile would build
    uncompiled: list[str] = field(default_factory=list)  # compiled code that ran eagerly, and why
    estimated_bytes: int = 0  # the most held at once in sizes that CUDA's libraries keep private

    def after_failures(self) -> int:
        """The index of the first span after the last OOM."""
        last = self.failures[-1].span if self.failures else -1
        return bisect_right(self.spans, last, key=lambda span: span.serial)

    @property
    def shortened(self) -> bool:
        return self.thinned_from is not None

    @property
    def sequence(self) -> list[int]:
        """The calls of the spans that were kept, in order and with the skipped ones spelt out."""
        found: list[int] = []
        for index in (call for span in self.spans for call in span.calls):
            operator = self.operators[index]
            found += operator.arguments["calls"] if operator.name == SKIPPED else [index]
        return found
