"""What a watched program did on its device: allocations, phases, loops and operators."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

# "inputs" runs from the end of one step to the next forward pass.
Phase = Literal["setup", "inputs", "forward", "backward", "optimizer", "evaluation", "saving"]
Role = Literal["weights", "gradients", "optimizer_state", "workspace", ""]


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int
    function: str = ""
    stack: tuple["Site", ...] = ()  # innermost first, libraries included; only for --snapshot

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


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
    blocks: int = 0
    tick: int = 0
    operators: int = 0  # how many have run, an index into Activity.sequence
    clock: float = 0.0  # seconds since the program began, without the time spent watching it
    waited: float = 0.0  # of those, for data loaders


@dataclass
class Span:
    """A stretch of the run in one phase."""

    phase: Phase
    update: int  # optimizer updates completed when it began
    end: Reading
    seconds: float
    site: Site | None = None  # where it began
    census: dict[str, int] = field(default_factory=dict)  # bytes by role, on real devices
    saved_bytes: int = 0  # in the tensors that it wrote to files


class Lap(NamedTuple):
    """The end of one iteration of a loop."""

    reading: Reading
    updates: int  # since the program began
    seconds: float  # since the loop began


class Feed(NamedTuple):
    """How fast a loader's workers are when nothing holds them up."""

    batch_seconds: float
    busy: float  # cores that they kept at work
    batches: int  # that were read ahead to find out


class Visit(NamedTuple):
    """An iteration that a shortened loop jumped to."""

    begin: Reading
    end: Reading
    share: float  # of the real iterations, those that would take its branches


@dataclass
class Loop:
    """One pass of a loop that ran a model."""

    kind: Literal["loader", "for", "steps"]  # "steps" is the whole run, update by update
    site: Site | None
    length: int | None  # iterations in a real run, where that can be known
    start: Reading
    parent: int | None = None  # the enclosing loop, as an index into Activity.loops
    laps: list[Lap] = field(default_factory=list)
    end: Reading | None = None
    trains: bool = False
    cut: bool = False  # trainprobe ended it early
    in_order: int = 0  # laps run before any jump to a later iteration or a chosen batch
    begin: Reading = field(default_factory=Reading)  # only its times and operators are known
    visits: list[Visit] = field(default_factory=list)
    released_every: int | None = None  # iterations, after which a library frees what it gathered
    # Loaders only:
    feed: Feed | None = None
    source: int = 0  # the same for every pass of one loader
    samples: int | None = None
    batch_size: int | None = None
    workers: int = 0
    varies: bool = False  # batch shapes differ
    scanned: int = 0  # batches whose shapes were seen

    def step_laps(self) -> list[Lap]:
        """The laps that compare with each other: under accumulation, those that updated."""
        laps = self.laps[: self.in_order]
        stepped = [b for a, b in pairwise(laps) if b.updates > a.updates]
        return laps if len(stepped) in (0, len(laps) - 1) else stepped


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
    span: int  # an index into Activity.spans


@dataclass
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
    # By line: whether each `if` that waits for a counter was taken after the first update
    branches: dict[str, bool] = field(default_factory=dict)
    stopped_at: Site | None = None
    shortened: bool = False  # the program saw less data, or fewer iterations, than it asked for
    changed: dict[str, str] = field(default_factory=dict)  # what each of Trial.changes met
    warnings: list[str] = field(default_factory=list)
    steps: list[Reading] = field(default_factory=list)  # when each update, or inference, ended
    samples: int | None = None  # as a Job states it
    cores: int = 1
    # Simulated runs only:
    allocations: list[Allocation] = field(default_factory=list)
    segments: list[SegmentChange] = field(default_factory=list)
    final_segments: list[dict[str, Any]] = field(default_factory=list)  # as in memory_snapshot()
    operators: list[Operator] = field(default_factory=list)
    sequence: list[int] = field(default_factory=list)  # indexes into operators, in order of call
    # matmul_tf32, cudnn_tf32 and cudnn_benchmark, as the program left them
    backend: dict[str, bool] = field(default_factory=dict)
    broadcasts: dict[str, list[bytes]] = field(default_factory=dict)  # for World.broadcasts
    guesses: list[Guess] = field(default_factory=list)
    estimated_bytes: int = 0  # the most held at once in sizes that CUDA's libraries keep private
