"""The answer of `batch` for one GPU."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.results import Fit, Verdict

Limit = Literal[
    "memory",
    "fraction",
    "max",
    "effective-batch",  # all of it fits at once
    "dataset",
    "plateau",  # a larger number gives the model nothing more
    "time",  # the program's own work on a larger batch would make its trials very slow
    "error",  # that is not an OOM
    "no-effect",  # the placeholder changes nothing
]


@dataclass
class SizeTrial:
    size: int
    verdict: Verdict
    peak_device_bytes: int | None
    note: str = ""  # why it was not chosen, where the verdict does not say
    samples_per_second: float | None = None


@dataclass
class Batch(Fit):
    """The answer for one GPU. Without a `batch_size`, the rest shows why there is none."""

    limited_by: Limit = "memory"
    limit: str = ""  # the same in a sentence
    accumulation_steps: int | None = None  # with --effective-batch
    updates_per_epoch: int | None = None
    command_line: str | None = None
    trials: list[SizeTrial] = field(default_factory=list)  # in the order of running
