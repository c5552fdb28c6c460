"""What the trials of `check` are told, and what they find."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainprobe.records.activity import Activity
from trainprobe.records.checks import CHECKS, Check, DataRead, Evidence, Probe, Rates, Reload
from trainprobe.records.record import Findings
from trainprobe.records.trial import Task

KEPT = "kept"  # the folder, in a scratch, of the files that --keep copies
FIRST_STEPS = 10  # updates; a program that crashes within them has not been checked

# In the order in which a difference in one would cause a difference in the next.
Kind = Literal[
    "weights", "optimizer", "scheduler", "scaler", "batch", "buffers", "loss", "copy", "random"
]


@dataclass(frozen=True)
class SavedModel:
    """A trained model, as another process can recognise it."""

    label: str
    signature: str
    stem: str  # of its files
    reload: Reload


@dataclass
class Trained:
    """The findings of the training run."""

    result: Evidence = field(default_factory=lambda: Evidence(checks=[]))
    versions: dict[str, str] = field(default_factory=dict)
    concluded: bool = False  # the training was judged, whatever happened afterwards
    trace_from: int | None = None  # set when a traced run could say where a NaN began
    saved: list[SavedModel] = field(default_factory=list)
    unsaved: list[Check] = field(default_factory=list)  # for models that got no further
    longest: int | None = None  # tokens that the main model takes
    learning: list[Check] = field(default_factory=list)  # the parts that need real values
    rates: list[float] = field(default_factory=list)  # of the first optimizer, at each update
    is_cut_short: bool = False  # by --timeout
    picks_device: bool = False  # a library that it uses would train on a GPU, if there were one
    has_loader: bool = False
    has_model: bool = False  # that it called
    crashed_late: bool = False  # after its first steps, or outside them


class Crash(NamedTuple):
    """What tells a crash that is the program's from one that our shortcuts may have caused."""

    place: str  # the kind of error, and its line
    message: str
    # "test": the program's own assert, raise or exit. "count": it may depend on a score, or on how
    # many iterations ran. "absence": something is missing that a skipped line may have made.
    kind: Literal["test", "count", "absence", "other"]
    is_certain: bool = False  # the data, or the size of a last batch, caused it
    fed: str = ""  # the unusual sample that the program had just been given


@dataclass
class Followed:
    """The findings of the run to the program's end."""

    activity: Activity = field(default_factory=Activity)
    steps: int | None = None  # of the real run
    crash: Crash | None = None
    data: list[DataRead] = field(default_factory=list)
    data_faults: list[str] = field(default_factory=list)
    data_warnings: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # the lines of loaders that time ran out for
    untried: int = 0  # unusual batches that the program was never given
    batches_checked: int = 0  # as they reached a model
    too_short_by: float = 0.0  # times as many steps would show where a doubtful schedule leads
    rates: list[Rates] = field(default_factory=list)
    learning: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Origin(NamedTuple):
    """Where a value stopped being finite."""

    sentence: str
    is_overflow: bool = False  # of a scaled fp16 gradient, which a smaller scale would cure


@dataclass
class Reloaded:
    checks: dict[str, Check] = field(default_factory=dict)  # by stem
    differences: dict[str, float | None] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    diverged: str = ""  # a probe's loss was not finite


class Mark(NamedTuple):
    """Enough of a value to tell whether it differs, and by about how much."""

    digest: int
    form: str  # a tensor's dtype and shape; any other value itself
    sample: tuple[float, ...] = ()


Snapshot = dict[tuple[Kind, str], Mark]


@dataclass
class StateHistory:
    """The state of a run just before each optimizer step, from its first checkpoint on."""

    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by steps taken so far
    saves: list[int] = field(default_factory=list)  # steps taken when a wanted checkpoint was made
    written: list[str] = field(default_factory=list)
    drawn: list[str] = field(default_factory=list)  # the generators that training draws from
    is_cut_short: bool = False  # by --timeout
    steps: int = 0


@dataclass(frozen=True)
class CheckTask(Task[Findings]):
    seed: int = 0  # given from outside, for programs that set none


@dataclass(frozen=True)
class Train(CheckTask[Trained]):
    """Train for some steps, judge them, then save and export."""

    entry = "trainprobe.worker.tasks.check.training:train"

    checks: tuple[str, ...] = CHECKS
    steps: int | None = None
    ignore: tuple[str, ...] = ()
    exporter: str = "auto"
    opset: int | None = None
    dynamic: tuple[tuple[str, int], ...] = ()  # (input, axis); "" is the first input
    texts: tuple[str, ...] = ()
    keep: bool = False


@dataclass(frozen=True)
class Follow(CheckTask[Followed]):
    """Take the program to its end, reading its data on the way."""

    entry = "trainprobe.worker.tasks.check.whole_run.task:follow"

    reads_data: bool = True
    seconds: float | None = None  # after its first update, where the usual limit would not do
    real_rates: tuple[float, ...] = ()  # the first learning rates, in a run with real values


@dataclass(frozen=True)
class Trace(CheckTask[Origin]):
    """Find where values stop being finite."""

    entry = "trainprobe.worker.tasks.check.origin:trace"

    trace_from: int = 0  # backward passes to let go by


@dataclass(frozen=True)
class LoadSaved(CheckTask[Reloaded]):
    """Start the program again, and load the trained models into its new ones."""

    entry = "trainprobe.worker.tasks.check.reloading:load"

    saved: tuple[SavedModel, ...] = ()
    folder: str = ""  # the training run's scratch; sharing it would let a script resume by itself
    shift_seeds: bool = False
    longest: int | None = None


@dataclass(frozen=True)
class Resume(CheckTask[StateHistory]):
    """Note the whole training state before each optimizer step."""

    entry = "trainprobe.worker.tasks.check.resume:follow"

    steps: int | None = None
    role: Literal["straight", "interrupted", "resumed"] = "straight"
    checkpoints: tuple[str, ...] = ()  # the paths that the resume arguments name
    stop_at: int | None = None  # the optimizer step, counted from 0, before which to stop
