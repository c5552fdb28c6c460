"""The result of `batch`."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.results import Fit, Result, Verdict

Limit = Literal[
    "memory",
    "fraction",
    "max",
    "effective-batch",  # all of it fits at once
    "dataset",
    "plateau",  # a larger number gives the model nothing more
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


@dataclass(kw_only=True)
class BatchResult(Result):
    command: str = "batch"
    results: list[Batch]

    @property
    def batch_size(self) -> int | None:
        """The size for the one GPU, or the smallest for several. None if any has none."""
        return min(each.batch_size or 0 for each in self.results) or None

    @property
    def exit_status(self) -> int:
        missing = {each.verdict for each in self.results if each.batch_size is None}
        return 1 if missing - {"unknown"} else 3 if missing else 0
