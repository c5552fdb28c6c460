"""A loop while it runs, and what its earlier passes showed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trainprobe.records.loops import Loop, Times, no_times, plus
from trainprobe.records.site import Site
from trainprobe.worker.pace.forecast import Forecast, Habits, Marks
from trainprobe.worker.pace.growth import Leftovers, Live, Rates, Series
from trainprobe.worker.pace.laps import Kind, LapTimes, kind_of

LONG = 8  # iterations


@dataclass(eq=False)
class Family:
    """All passes of one loop."""

    loop: Loop
    laps: LapTimes = field(default_factory=LapTimes)
    warm: Times = field(default_factory=no_times)  # in the iterations after warm-up,
    warm_count: int = 0  # skipped ones included
    steps: int = 0  # updates, with those of the iterations that were skipped inside
    rates: Rates | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)
    habits: Habits = field(default_factory=Habits)
    opening: Live | None = None  # what was live after the last pass's first iteration
    left_at: int | None = None  # where the program last broke out of it, or it ran out
    holds_epochs: bool = False  # each iteration contains a whole training loop
    holds_folds: bool = False  # or a whole loop over epochs


@dataclass(eq=False)
class Pass:
    """Most never touch a model, and are never recorded."""

    kind: Literal["loader", "for"]
    site: Site | None
    length: int | None
    parent: "Pass | None" = None
    source: object = None  # tells loaders at one place apart
    family: Family | None = None
    start: tuple[int, int, int] = (0, 0, 0)  # updates, backward and forward passes
    start_step: int = 0
    start_times: Times = field(default_factory=no_times)
    start_seconds: float = 0.0  # of the budget
    lapped: float = 0.0  # the same, when its last iteration ended
    mark: Times = field(default_factory=no_times)  # when the iteration began
    at: int = 0  # iterations behind it in the real run
    skipped: int = 0
    idle: int = 0  # iterations before its first update
    laps: int = 0  # iterations that ran, since the first that touched a model
    lap_times: LapTimes = field(default_factory=LapTimes)
    series: Series = field(default_factory=Series)
    answers: tuple[bool, ...] = ()  # of this iteration, to the tests of the loop's own variable
    answered: set[tuple[bool, ...]] = field(default_factory=set)
    marks: Marks = field(default_factory=Marks)
    forecast: Forecast | None = None  # once it is cut
    counter: int | None = None  # the program's own number for this iteration
    in_body: bool = False
    holds_loop: bool = False  # this iteration has contained a long loop
    is_outer: bool = False  # and so did the one before
    cut: bool = False
    spread: int = 1  # visits then, evenly among the iterations that are skipped
    is_in_lockstep: bool = False  # other ranks make the same visits, so no data may choose them
    # A `for` loop that merely iterates over a loader is its shell, and has no laps of its own.
    feeder: "Pass | None" = None
    shell: "Pass | None" = None
    is_drawn_from: bool = False  # a loader whose batches another loop takes one by one
    describe: Callable[[Loop], None] = lambda loop: None
    last_given: int = 0  # the id of a loader's latest batch
    fresh: Callable[[], Any] | None = None  # another, once it has been cut and has ended
    wants_more: Callable[[], bool] | None = None  # a trainer library, of a loader that was cut
    extras: int = 0  # batches given for that reason

    @property
    def remaining(self) -> int | None:
        known = (self.family and self.family.left_at) or self.length
        return None if known is None else max(known - self.at, 0)

    def mix(self, counts: Mapping[tuple[bool, ...], int]) -> dict[Kind, float]:
        """How many of the next iterations are of each kind. `counts` are by their answers."""
        forecast, total = self.forecast, sum(counts.values())
        shares = forecast.shares(self.at, total) if forecast else {frozenset(): 1.0}
        return {
            kind_of(answers) | holding: count * share
            for answers, count in counts.items()
            for holding, share in shares.items()
        }

    def times_of(self, mix: Mapping[Kind, float]) -> Times:
        assert self.family is not None
        basis, times = self.lap_times.after(self.family.laps), no_times()
        ignored = frozenset(self.family.habits.each_lap or ()).difference(
            self.forecast.foreseen if self.forecast else ()
        )
        for kind, count in mix.items():
            times = plus(times, basis.mean(kind, ignored), count)
        return times
