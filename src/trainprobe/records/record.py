"""The record of a trial: what happened, as plain data."""

from dataclasses import dataclass, field
from typing import Generic, Literal

from typing_extensions import TypeVar

from trainprobe.records.activity import Activity

Findings = TypeVar("Findings", default=Activity)

Ending = Literal[
    "finished",  # the program reached its end, or exited with status 0
    "stopped",  # trainprobe had seen enough
    "oom",  # the device ran out of memory, and the program did not recover
    "raised",
    "exited",  # with a status other than 0
    "killed",  # by a signal
    "timeout",
    "host-memory",  # the worker outgrew this machine's memory, or --memory on the CPU
    "unsupported",  # it needs something that trainprobe cannot model or has hidden
    "usage",  # bad input that only the worker could notice; the supervisor raises UsageError
]


@dataclass
class Record(Generic[Findings]):
    """Everything that one trial showed."""

    ending: Ending = "finished"
    detail: str = ""  # the cause of the ending, in a sentence
    traceback: str = ""  # the user's own, without our frames
    output: str = ""  # standard output and error, interleaved
    seconds: float = 0.0
    host_peak_bytes: int = 0
    protection: str = ""  # which layers guarded the user's files
    redirected: list[str] = field(default_factory=list)  # paths that the program tried to change
    assumptions: list[str] = field(default_factory=list)
    findings: Findings | None = None  # what the trial's task found, if it got to say
    whole_traceback: str = ""  # with our frames, for --verbose
    status: int | None = None  # that the program exited with
    is_our_bug: bool = False  # what was raised is trainprobe's fault, not the program's
    is_about_values: bool = False  # with other numbers, it might not have been raised


def activity_of(record: Record) -> Activity:
    """An empty one, if the worker was lost before it could send its own."""
    return record.findings or Activity()
