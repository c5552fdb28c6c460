"""A trial: one run of a target on one device, with stated changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, cast

from typing_extensions import TypeVar

from trainprobe.records.activity import Activity
from trainprobe.records.gpu import Gpu
from trainprobe.records.options import Options
from trainprobe.records.record import Findings, Record
from trainprobe.records.world import World

# Names a folder, in a worker's environment, that all the trials of a command can read and write.
SHARED_FOLDER = "TRAINPROBE_SHARED"


@dataclass(frozen=True)
class Launcher:
    """torchrun or one of its kin, as it stood before the program."""

    words: tuple[str, ...]
    nproc: int | None = None  # None is one for each card
    nodes: int = 1
    ranked: bool = True  # False where a single process gets no rank
    rank_flag: str = ""  # that it passes the local rank in
    variables: Mapping[str, str] = field(default_factory=dict)  # that it sets


@dataclass(frozen=True)
class Target:
    """A program with arguments."""

    kind: Literal["script", "module", "notebook", "job", "command"]
    name: str  # as the user typed it: "train.py", "pkg.train", "jobs.py:job", "timm:resnet50"
    args: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # --set NAME=VALUE
    payload: bytes | None = None  # a live Job from the caller's process, by cloudpickle
    variables: Mapping[str, str] = field(default_factory=dict)  # the leading NAME=value words
    launcher: Launcher | None = None

    @property
    def environment(self) -> dict[str, str]:
        """What the command line adds to the environment."""
        return {**self.variables, **(self.launcher.variables if self.launcher else {})}

    def has_flag(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self.args)


@dataclass(frozen=True)
class TimingOptions:
    """Options of the observing task, for trials whose times are wanted."""

    loader_seconds: float  # to spend on timing each loader's workers
    step_seconds: float = 0.0  # to keep training for; such a run does not count memory
    steps_only: bool = False  # stop after that
    most_epochs: int | None = None  # shorten the loop over epochs here, whatever it is doing


SECONDS = 10.0  # for which a program's loops run in full
_QUICK, _GUIDE = 0.05, 0.025
_RUN_UP = 3  # updates before a failure, from which nothing is skipped


@dataclass(frozen=True)
class Pace:
    """How much of a long run may be left out."""

    effort: float = 1.0  # in units of SECONDS; --thorough lifts the limit of a whole one
    seconds: float = field(default_factory=lambda: SECONDS)
    full_from: int | None = None  # the update from which no call is skipped and no batch repeated
    patient: bool = False  # evaluations are never thinned
    advances: bool = True  # the program's own counters go on over the iterations that are skipped
    guess: Literal["typical", "fewest", "most"] = "typical"  # where a guess decides a size
    is_guide: bool = False  # a slow run is stopped once it has trained on its largest batches
    spent: float = 0.0  # seconds of earlier trials, which count as a slow start does

    @property
    def limit(self) -> float:
        return self.effort * self.seconds

    def quick(self) -> "Pace":
        """For a trial that goes through every part of the program, and lingers in none."""
        return replace(self, effort=min(self.effort, _QUICK))

    def guide(self) -> "Pace":
        """For a trial that only points a search at the size to run in full."""
        return replace(self, effort=min(self.effort, _GUIDE), is_guide=True)

    def careful(self, updates: int) -> "Pace":
        """For a trial that skips no call near where another failed, after that many updates."""
        return replace(self, full_from=max(updates - _RUN_UP, 0))

    def to_reach(self, seconds: float) -> "Pace":
        """For a trial that needs only to get a little past where another was after that long."""
        wanted = _QUICK + 1.5 * seconds / self.seconds
        return self if wanted >= 1 else replace(self, effort=min(self.effort, wanted))


@dataclass(frozen=True)
class Task(Generic[Findings]):
    """What a worker does with a target. A subclass holds its options and names its findings."""

    entry: ClassVar[str]  # "module:function", which the worker calls with the trial and a Channel


@dataclass(frozen=True)
class Observe(Task[Activity]):
    """Run the target, and record what it does on the device."""

    entry = "trainprobe.worker.tasks.observe:observe"

    timing: TimingOptions | None = None


@dataclass(frozen=True)
class Idle(Task[None]):
    entry = "trainprobe.worker.tasks.idle:idle"


AnyTask = TypeVar("AnyTask", bound=Task[Any], default=Observe, covariant=True)
NewTask = TypeVar("NewTask", bound=Task[Any])


@dataclass(frozen=True)
class Change:
    """Something altered from outside the program. As text, it tells the user how to do the same.

    A subclass overrides `edit`, `apply` or `install`, by what it alters.
    """

    def edit(self, target: Target) -> Target:
        return target

    def apply(self, trial: "Trial") -> "Trial":
        return replace(trial, target=self.edit(trial.target), changes=(*trial.changes, self))

    def install(self, watcher: Any) -> None:
        """Called in the worker before the program starts. Only this method may import torch."""

    def for_job(self) -> "Change":
        """What the built-in loop takes in its place, where it has a flag for it."""
        return self

    def suited(self, target: Target) -> "Change":
        return self.for_job() if target.kind == "job" else self


@dataclass(frozen=True)
class Trial(Generic[AnyTask]):
    """Exactly one of `gpu` (simulate) and `device` (measure) is set."""

    target: Target
    gpu: Gpu | None = None
    device: str | None = None
    disguise: str = "cuda"  # the device type that the virtual GPU answers to, or "mps"
    world: World | None = None  # None is a plain process, without torchrun
    memory_bytes: int | None = None  # --memory: less than the device really has
    capped: bool = True  # False lifts the simulated capacity, to learn how much is needed
    values: Literal["fast", "real"] = "fast"
    pace: Pace = field(default_factory=Pace)
    weights: bool = True  # False is --no-weights
    explain_oom: bool = True  # follow a simulated OOM with a run that is not capped
    examines_workers: bool = True  # of loaders, for the host's memory. A limit on that always does
    own_failures: frozenset[str] = frozenset()  # where other trials showed it to fail by itself
    changes: tuple[Change, ...] = ()  # that have been applied to it, in order
    stacks: bool = False  # record the whole stack of each allocation
    timeout: float = 600.0
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Options = field(default_factory=Options)  # as given; the fields above overrule them
    card: int = 0  # the one to follow closely, of several in one process
    task: AnyTask = Observe()  # type: ignore[assignment]

    @property
    def place(self) -> str:
        """The name that results give the card or the device."""
        return self.gpu.name if self.gpu else self.device or ""

    @property
    def host_limit(self) -> int | None:
        """On the CPU, the device's memory is the host's."""
        return self.options.host_bytes or (self.memory_bytes if self.device == "cpu" else None)

    def doing(self, task: NewTask) -> "Trial[NewTask]":
        """The same target in the same place, for another task."""
        return replace(cast("Trial[NewTask]", self), task=task)

    def traceback_of(self, record: Record[Any]) -> str:
        """The one to show."""
        return (self.options.verbose and record.whole_traceback) or record.traceback


@dataclass(frozen=True)
class Launch(Task[dict[int, Record]]):
    """Start real ranks, and gather the record of each."""

    entry = "trainprobe.worker.tasks.torchrun:launch"

    trial: Trial  # that each of them runs
    node: int  # which machine this is
