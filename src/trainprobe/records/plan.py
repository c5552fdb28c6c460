"""The parts of the result of `plan`."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.results import Fit, Verdict


@dataclass
class Stage:
    """A function that prepares one sample, and what it is planned to make."""

    name: str
    samples: int
    total_seconds: float
    total_range_seconds: tuple[float, float]
    seconds_per_sample: float  # with the time lost on failed calls
    budget_seconds: float | None  # None where a number of samples was asked for
    calls: int  # that were timed
    failures: dict[str, int]  # of those calls, by cause


@dataclass
class Cell:
    """One combination of samples and batch size."""

    samples: int | None
    batch_size: int | None
    verdict: Verdict  # on memory
    fits: bool = False  # in memory and in time
    epochs: int | None = None
    total_seconds: float | None = None
    total_range_seconds: tuple[float, float] | None = None


@dataclass
class Plan(Fit):
    """The recommendation for one GPU. `verdict` and the sizes are about its memory."""

    fits_budget: bool | None = None  # None where there is no telling
    epochs: int | None = None  # 0 if nothing fits
    samples: int | None = None  # in each epoch
    batches: int | None = None  # in the whole run
    total_seconds: float | None = None  # if nothing fits, for the least that could be run
    total_range_seconds: tuple[float, float] | None = None
    parts_seconds: dict[str, float] = field(default_factory=dict)  # adds up to total_seconds
    epoch_seconds: float | None = None
    limited_by: Literal["time", "memory", "request"] | None = None
    smallest_budget_seconds: float | None = None  # if nothing fits
    dataset_samples: int | None = None
    as_written_seconds: float | None = None  # with the program's own epochs or steps
    as_written_fits: bool | None = None  # None also where the budget lies within its range
    as_written_reason: str = ""  # where it would be cut off, or why its time is not known
    marked_value: int | None = None  # for {epochs} or {steps}
    counted_loop: str = ""  # whose iterations `epochs` counts, where another could be meant
    gpu_only_seconds: float | None = (
        None  # of total_seconds, the device's in training and validation
    )
    cost: float | None = None  # of total_seconds, in the currency of --price
    settings: dict[str, int] = field(default_factory=dict)
    command_line: str = ""  # the target, with its marks filled in
    grid: list[Cell] = field(default_factory=list)


@dataclass
class Rank:
    """One GPU's time and cost for work that is the same on all."""

    gpu: str
    samples: int
    epochs: int
    batch_size: int | None
    total_seconds: float
    cost: float | None
    time_rank: int = 0  # from 1
    cost_rank: int | None = None
    world_size: int | None = None
    marked_value: int | None = None
