"""What a worker finds when it calls a preparation stage."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.records.trial import Task


class Call(NamedTuple):
    seconds: float
    failure: str  # its cause, or empty


@dataclass
class StageRun:
    import_seconds: float = 0.0
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class TimeStage(Task[StageRun]):
    entry = "trainprobe.worker.tasks.stage:time_stage"

    seconds: float  # to keep calling for
