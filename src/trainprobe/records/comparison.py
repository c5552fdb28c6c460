"""The result of `report --compare`."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.results import Result

Unit = Literal["bytes", "seconds", "count", "outcome"]


@dataclass
class Change:
    subject: str  # a GPU, a check or a benchmark's row
    name: str
    unit: Unit
    earlier: int | float | str | None
    now: int | float | str | None
    worse: bool


@dataclass(kw_only=True)
class ReportResult(Result):
    command: str = "report"
    changes: list[Change]
    warnings: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 0
