"""What `calibrate` measures, and its result."""

from dataclasses import dataclass, field

from trainprobe.records.gpu import Gpu, OperatorTime, Workspace
from trainprobe.records.results import Result
from trainprobe.records.trial import Task


@dataclass
class DeviceFindings:
    """What the worker measured."""

    gpu: Gpu  # only what the device says about itself
    capacity_bytes: int = 0
    context_bytes: int = 0
    timings: list[OperatorTime] = field(default_factory=list)
    workspaces: list[Workspace] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Calibrate(Task[DeviceFindings]):
    entry = "trainprobe.worker.tasks.calibrate.task:calibrate"

    quick: bool = False  # one brief timing of each kind


@dataclass
class Rate:
    """The best that one kind of operator reached."""

    operator: str
    precision: str
    tflops: float


@dataclass(kw_only=True)
class CalibrateResult(Result):
    """Every figure is measured. Without `file`, `reason` says why nothing was written."""

    command: str = "calibrate"
    file: str | None = None
    reason: str = ""
    device: str = ""
    capacity_bytes: int | None = None
    context_bytes: int | None = None
    rates: list[Rate] = field(default_factory=list)
    memory_bytes_per_second: float | None = None
    launch_seconds: float | None = None  # for each operator, with Python and autograd
    largest_workspace_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 0 if self.file else 3
