"""The answer for one GPU, and its parts."""

from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from typing_extensions import Self

from trainprobe.records.machine import CardUse
from trainprobe.records.notices import Notice

Verdict = Literal["fits", "tight", "unknown", "oom"]  # from the best to the worst
PeakPhase = Literal[
    "setup", "forward", "backward", "optimizer", "evaluation", "between epochs", "after training"
]
Bound = Literal["compute", "memory", "launch"]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


@dataclass
class PhaseMemory:
    """Allocated memory around one phase, in the step where that phase was at its largest."""

    name: str
    after_bytes: int
    peak_bytes: int


@dataclass
class Share:
    """What one module or source line holds at the peak."""

    name: str
    bytes: int


@dataclass
class TimeShare:
    """How long the device works on one kind of operator in a step."""

    name: str
    seconds: float


@dataclass
class InputPipeline:
    """The data loader that feeds the step."""

    batch_seconds: float  # from one batch to the next, when nothing holds it up
    workers: int  # with none, its time adds to the step's
    cpus: int
    basis: Literal["measured", "estimated"]  # estimated when scaled to --cpus
    sets_pace: bool
    samples_per_second: float  # of the loader and the step together


@dataclass
class Generation:
    """The run's longest generation, in which no sequence ends early."""

    sequences: int  # beams count one each
    new_tokens: int  # in each
    prefill_seconds: float
    tokens_per_second: float  # of all sequences together, after the prefill


@dataclass
class Timeline:
    """Memory at the fullest moment of each stretch of the run. The lists are of one length."""

    phases: list[str]
    device_bytes: list[int]
    categories_bytes: dict[str, list[int]]


@dataclass
class Growth:
    """Memory that each iteration of a loop leaves behind."""

    phase: Literal["training", "evaluation"]
    bytes_per_iteration: int
    iterations: int | None  # in the real run; None where nothing says how long the loop is
    iterations_that_fit: int
    outlives_epoch: bool
    line: str | None  # that allocates what is kept
    loop: str | None


@dataclass
class RankFit:
    """One rank of a distributed run."""

    rank: int
    verdict: Verdict
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_device_bytes: int | None = None
    step_seconds: float | None = None


@dataclass
class Remedy:
    """A change to the run, and what its simulation showed."""

    name: str  # such as "checkpointing", or several joined by "+"
    change: str  # what to do
    gpu: str
    verdict: Verdict
    peak_allocated_bytes: int | None
    peak_device_bytes: int | None
    complete: bool | None = None


@dataclass
class Fit:
    """The answer for one GPU. A figure that the run did not establish is None."""

    gpu: str
    basis: Literal["simulated", "measured"]
    verdict: Verdict
    reason: str = ""  # why it is oom or unknown
    # Whether the verdict rests on nothing skipped, projected or guessed that could change it.
    complete: bool | None = None
    incomplete_reasons: list[str] = field(default_factory=list)
    covers: str = ""  # how much of the program the verdict is about
    # After a simulated oom, the peaks are those of a second run without the limit.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_device_bytes: int | None = None
    peak_device_range_bytes: tuple[int, int] | None = None
    capacity_bytes: int | None = None
    headroom_bytes: int | None = None
    needed_bytes: int | None = None  # on oom
    oom_line: str | None = None
    peak_phase: PeakPhase | None = None
    step_seconds: float | None = None  # one update with its accumulation, or one inference
    step_range_seconds: tuple[float, float] | None = None
    samples_per_second: float | None = None
    step_bound: Bound | None = None
    input: InputPipeline | None = None
    generation: Generation | None = None
    slowest_operators: list[TimeShare] = field(default_factory=list)
    batch_size: int | None = None
    # With --nproc, the other figures are those of `rank`, the fullest, and batch_size is its own.
    world_size: int | None = None
    rank: int | None = None
    global_batch_size: int | None = None
    ranks: list[RankFit] = field(default_factory=list)
    # With several cards in one process, the other figures are those of `card`, the fullest.
    card: int | None = None
    cards: list[CardUse] = field(default_factory=list)
    peak_host_bytes: int | None = None  # of one machine, with its loader workers
    written_bytes: int | None = None  # the most that the program's files take at once
    parameters: int | None = None
    updates: int = 0
    breakdown_bytes: dict[str, int] = field(default_factory=dict)  # adds up to peak_device_bytes
    phases: list[PhaseMemory] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)
    largest_modules: list[Share] = field(default_factory=list)
    largest_lines: list[Share] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)
    timeline: Timeline | None = field(default=None, repr=False)
    remedies: list[Remedy] = field(default_factory=list)  # the best first
    advice: list[str] = field(default_factory=list)  # what cannot help, or was not tried
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    traceback: str = ""
    output: str = ""

    @property
    def severity(self) -> int:
        """The one ranking of verdicts: 0 for fits, and more for each worse one."""
        return VERDICTS.index(self.verdict)

    def warned(self, *notices: Notice) -> Self:
        return replace(self, warnings=[*self.warnings, *notices])

    def assuming(self, *notices: Notice) -> Self:
        return replace(self, assumptions=[*self.assumptions, *notices])
