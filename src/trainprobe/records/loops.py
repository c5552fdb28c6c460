"""How far a watched program got: its loops, its data, its branches and its time."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainprobe.records.site import Site

Part = Literal["training", "validation", "saving", "other", "input"]

# Seconds for each of SLOTS. A list, because the worker adds to it several times in every step.
Times = list[float]
SLOTS: list[tuple[Part, Literal["measured", "predicted"]]] = [
    ("training", "measured"), ("validation", "measured"), ("saving", "measured"),
    ("other", "measured"), ("input", "measured"),
    ("training", "predicted"), ("validation", "predicted"), ("saving", "predicted"),
    ("other", "predicted"),
]  # fmt: skip
TRAINING, VALIDATION, SAVING, OTHER, INPUT, PREDICTED = range(6)


def no_times() -> Times:
    return [0.0] * len(SLOTS)


def plus(times: Times, more: Times, factor: float = 1.0) -> Times:
    return [a + b * factor for a, b in zip(times, more, strict=True)]


class Position(NamedTuple):
    """A moment in the real run's terms, with the iterations that were skipped counted."""

    step: int = 0  # optimizer updates completed
    epoch: int | None = None  # as the program counts them

    def __str__(self) -> str:
        """As the step that is under way."""
        return f"{'' if self.epoch is None else f'epoch {self.epoch:,}, '}step {self.step + 1:,}"


class Feed(NamedTuple):
    """How fast a loader's workers are when nothing holds them up."""

    batch_seconds: float
    busy: float  # cores that they kept at work
    batches: int  # that were read ahead to find out


@dataclass
class Trend:
    """Memory that each iteration of a loop leaves behind."""

    rate: float  # bytes
    peak_rate: float  # twice that, where results are concatenated as they come
    site: Site | None  # that allocates most of it
    peak: int  # when this was noted,
    in_pass: int  # after so many iterations of the pass,
    in_all: int  # and of all passes
    outlives: bool = False  # it is still there in the next pass


@dataclass(eq=False)
class Loop:
    """A loop that ran a model, over all its passes."""

    kind: Literal["loader", "for"]
    site: Site | None
    parent: "Loop | None" = None
    length: int | None = None  # of a pass in the real run, where that can be known
    passes: int = 0
    ran: int = 0  # iterations
    skipped: int = 0
    updates: int = 0  # in the iterations that ran
    backwards: int = 0
    cut: bool = False  # trainprobe ended a pass early
    is_open_ended: bool = False  # and nothing said how much of it was left
    is_unfinished: bool = False  # the run was stopped, or failed, inside it
    began: float = 0.0  # seconds into the run
    times: Times = field(default_factory=no_times)  # of its passes, the loops inside included
    lap: Times = field(default_factory=no_times)  # of the mean iteration, once it is warm
    trend: Trend | None = None
    # Loaders only:
    is_drawn_from: bool = False  # another loop calls next() on it
    feed: Feed | None = None
    samples: int | None = None
    batch_size: int | None = None
    workers: int = 0
    wait: float = 0.0  # for a typical batch

    @property
    def trains(self) -> bool:
        return self.backwards > 0

    @property
    def iterations(self) -> int:
        """In the real run."""
        return self.ran + self.skipped


@dataclass
class Data:
    """How much of a loader's data was read. Copies of those batches stood in for the rest."""

    site: Site | None
    batches: int | None  # in a pass
    read: float = 0  # the most in any one pass
    repeated: int = 0
    varies: bool = False  # batches differ in shape
    is_uniform: bool = False  # its collation and a spread of samples show that they cannot
    decides: bool = False  # the program reads its values on the host, or sizes things by them

    @property
    def share(self) -> float | None:
        return min(self.read / self.batches, 1.0) if self.batches else None

    @property
    def may_hide_more(self) -> bool:
        return self.share != 1 and (self.decides or not self.is_uniform)


class Branch(NamedTuple):
    """Lines that never ran, under a test that the program made again and again."""

    site: Site
    last_line: int
    is_harmless: bool  # they only report, count or leave
    is_guessed: bool  # the test compared computed numbers, which a simulation makes up
    is_at_a_limit: bool = False  # the test compares amounts, so a longer run may turn it

    def __str__(self) -> str:
        return f"{self.site}{f'-{self.last_line}' if self.last_line > self.site.line else ''}"
