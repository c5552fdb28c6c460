"""What `calibrate` measures."""

from dataclasses import dataclass, field

from trainprobe.records.gpu import Gpu, OperatorTime, Workspace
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
