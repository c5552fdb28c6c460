"""What `bench` asks of a worker, and the raw figures that come back."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.modes import Mode
from trainprobe.records.trial import Task

CASES = ("conv64", "unet128", "matmul", "attention")
REFERENCE = -1  # stands for the strict fp32 pass where a mode's position is expected

Status = Literal["ok", "non-finite", "unsupported", "oom", "failed", "not-predicted"]
Step = Literal["inference", "training", "call"]
Place = tuple[str, int, int]  # a case, a batch size and the position of a mode


@dataclass
class ModeTimes:
    """One mode at one batch size."""

    mode: Mode
    status: Status = "ok"
    note: str = ""
    emulated: bool = False
    seconds: list[float] = field(default_factory=list)  # per batch, in each round
    predicted: tuple[float, float, float] | None = None  # low, likely and high seconds
    first_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    absolute_error: float | None = None


@dataclass
class Contest:
    """The modes that took turns on the same weights and inputs."""

    case: str
    batch_size: int
    step: Step
    timings: list[ModeTimes]
    flops: float | None = None  # per batch
    largest_activation: float | None = None  # in strict fp32
    largest_layer: str | None = None


@dataclass
class BenchFindings:
    kind: str = ""  # the device type
    versions: dict[str, str] = field(default_factory=dict)
    contests: list[Contest] = field(default_factory=list)
    running: Place | None = None  # what is to blame if the worker dies now
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Bench(Task[BenchFindings]):
    """None leaves the choice to the target and the device."""

    entry = "trainprobe.worker.tasks.bench.task:bench"

    cases: tuple[str, ...] = ()  # built in; with none, the trial's target is the one case
    live: bool = False  # the target's payload is a module or callable with its inputs
    modes: tuple[Mode, ...] | None = None
    batch_sizes: tuple[int, ...] | None = None
    train: bool | None = None
    seconds: float = 1.0  # of timing for each row
    # For a worker that takes over from one that died:
    done: frozenset[tuple[str, int]] = frozenset()
    fatal: dict[Place, tuple[Status, str]] = field(default_factory=dict)
