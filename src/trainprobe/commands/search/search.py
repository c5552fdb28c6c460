"""The search for the largest size: each one is a whole trial, from clean state."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from trainprobe.commands.search import reach
from trainprobe.commands.search.accumulation import accumulating
from trainprobe.commands.search.limits import Limits
from trainprobe.commands.search.scales import Scales, overturned
from trainprobe.commands.search.sizes import Probe, bracket, next_size
from trainprobe.commands.verdict.assess import Assessment
from trainprobe.commands.verdict.doubting import place_of_failure
from trainprobe.commands.verdict.judge import judge
from trainprobe.errors import UsageError
from trainprobe.records.batch import Limit
from trainprobe.records.changes import Size
from trainprobe.records.record import Record
from trainprobe.records.trial import Observe, Trial
from trainprobe.runner.runner import Runner

_COSTLY = ("timeout", "host-memory", "unsupported")  # not worth narrowing down
_EXACT_SECONDS = 12.0  # of trials, with two more, after which sizes within 1% are not told apart
_WORTH_A_CORE = 0.8  # seconds of a trial
_NEAR = 1.15  # this close to a good size, what an overrun would have needed adds nothing
IN_TIMEOUT = 20  # trials, of the slowest size that a hasty search still tries

Length = Literal["guide", "quick", "whole"]


@dataclass
class Search:
    """What a search found. `size` is None if no size is good."""

    assessments: dict[int, Assessment] = field(default_factory=dict)  # in the order of running
    objections: dict[int, str] = field(default_factory=dict)  # to sizes whose verdict is fits
    size: int | None = None
    limited_by: Limit = "error"
    obstacle: int | None = None  # the size that stopped it, or that best shows why none is good
    ceiling: int | None = None  # the size of the data set, or where memory stopped growing
    untried: tuple[int, float] | None = None  # the size that would be too slow, and its seconds

    @property
    def chosen(self) -> Assessment | None:
        return None if self.size is None else self.assessments[self.size]


def search(
    runner: Runner,
    trial: Trial,
    limits: Limits,
    *,
    epochs: float | None = None,
    resize: Callable[[int], Trial] | None = None,
    known: tuple[int, Assessment] | None = None,
    is_hasty: bool = False,
) -> Search:
    """The largest size with the verdict `fits`, and what rules out the next.

    `resize` makes the trial for a size, if no placeholder does. `known` is an earlier trial
    and its size, to start the curve from. If it `is_hasty`, a long run that confirms the size is
    thinned sooner by the time that the search has taken, and very slow sizes are not tried.
    """
    resize = resize or (lambda size: Size(size).apply(trial))
    searcher = _Searcher(runner, resize, limits, epochs, is_hasty)
    hints = [searcher.scales.probe(*known)] if known else []
    while True:
        while (size := searcher.next(hints)) is not None and not searcher.gives_up_at(size):
            searcher.run(size, searcher.likely_next(size, hints))
            searcher.look_further_if_need_be()
        found = searcher.conclude()
        if searcher.confirms(found):
            return searcher.conclude()
        searcher.look_further_if_need_be()


class _Searcher:
    def __init__(
        self,
        runner: Runner,
        resize: Callable[[int], Trial],
        limits: Limits,
        epochs: float | None,
        is_hasty: bool,
    ) -> None:
        self._runner = runner
        self._resize = resize
        self._limits = limits
        self._is_hasty = is_hasty
        self._seconds = 0.0  # of all its trials
        self.scales = Scales(runner, limits.fraction, epochs)
        self._sizes = limits.sizes()
        self._found = Search()
        self._probes: list[Probe] = []
        # Each serves until a longer run has overturned what its trials showed.
        self._length: Length = "guide" if resize(self._sizes[0]).pace.effort >= 1 else "whole"

    def confirms(self, found: Search) -> bool:
        """Run the size in full, if it has not been. False if the search must go on."""
        if (size := found.size) is None:
            return not (found.obstacle and self._was_stopped(found.obstacle) and self._lengthen())
        before, whole = found.assessments[size], self._resize(size).pace
        if before.trial.pace.effort >= whole.effort:
            return True
        has_workers = any(loop.workers for loop in before.activity.loops)
        if before.fit.complete and not (has_workers or before.activity.has_borrowed):
            trial = replace(before.trial, pace=whole, examines_workers=True)
            found.assessments[size] = replace(before, trial=trial)
            return True
        guess, self._length = next(p for p in self._probes if p.size == size), "whole"
        self._probes.remove(guess)
        was_stopped = self._was_stopped(size)
        self.run(size)
        if self._probes[-1].outcome == "good":
            return True
        after = found.assessments[size].fit
        if was_stopped and after.peak_phase != before.fit.peak_phase:
            self._length = "quick"  # which gets to that phase too
        self._probes[-1] = overturned(guess, self._probes[-1], before.fit, after)
        guides = {n for n, each in found.assessments.items() if not each.fit.complete}
        self._probes = [p for p in self._probes if p.outcome != "good" or p.size not in guides]
        return False

    def _was_stopped(self, size: int) -> bool:
        tried = self._found.assessments[size]
        return tried.trial.pace.is_guide and tried.record.ending == "stopped"

    def _lengthen(self) -> bool:
        """Forget the guides that were stopped early, and go on with trials that are not."""
        stopped = {probe.size for probe in self._probes if self._was_stopped(probe.size)}
        self._probes = [probe for probe in self._probes if probe.size not in stopped]
        self._length = "quick" if self._length == "guide" else self._length
        return bool(stopped)

    def look_further_if_need_be(self) -> None:
        """On signs that the answer lies beyond where the guides stopped."""
        tried, ceiling = self._found.assessments, self._within_reach()[1]
        good = sorted(probe.size for probe in self._probes if probe.outcome == "good")
        peaks = {tried[size].fit.peak_allocated_bytes for size in good}
        is_level = len(peaks) == 1 and good[-1] >= 2 * good[0]
        fails_late = any(a.record.ending == "raised" and a.activity.updates for a in tried.values())
        grows = any(each.fit.growth for each in tried.values())  # and may yet level off
        if is_level or fails_late or grows or (ceiling and ceiling.cause != "dataset"):
            self._lengthen()

    def next(self, hints: Sequence[Probe], assumed: Probe | None = None) -> int | None:
        probes, ceiling = self._within_reach()
        tried = self._found.assessments
        endings = [tried[p.size].record.ending for p in probes if p.outcome == "error"]
        if sum(ending in _COSTLY for ending in endings) > (bracket(probes)[0] is not None):
            return None
        if ceiling and ceiling.cause == "no-effect":  # unless the data ran out below every trial
            smaller = (n for n in self._sizes[:2] if n < ceiling.size and n not in tried)
            return next(smaller, None)
        sizes = self._sizes[: bisect_right(self._sizes, ceiling.size)] if ceiling else self._sizes
        if not sizes:
            raise UsageError(
                f"The program has only {ceiling and ceiling.size} samples to give, and the "
                f"smallest size allowed is {self._sizes[0]}. Lower --min or --multiple-of."
            )
        samples = {loop.samples for each in tried.values() for loop in each.activity.loops}
        longest = max((each.record.seconds for each in tried.values()), default=0)
        is_costly = self._seconds + 2 * longest > _EXACT_SECONDS
        probes += [assumed] if assumed else []
        return next_size(probes, sizes, hints, sorted(filter(None, samples)), is_costly)

    def gives_up_at(self, size: int) -> bool:
        seconds = self._too_many_seconds(size)
        self._found.untried = (size, seconds) if seconds else None
        return bool(seconds)

    def _too_many_seconds(self, size: int) -> float | None:
        """What the program's own work would take at that size, if it is not worth waiting for."""
        tried, probes = self._found.assessments, self._within_reach()[0]
        if not self._is_hasty or bracket(probes)[1] is not None:
            return None
        guides = {n: each.activity for n, each in tried.items() if each.trial.pace.is_guide}
        seconds = reach.foreseen_seconds(guides, size)
        return seconds if seconds * IN_TIMEOUT > self._resize(size).timeout else None

    def likely_next(self, size: int, hints: Sequence[Probe]) -> int | None:
        """What would follow if this size is good, where another core could try that meanwhile."""
        tried = self._found.assessments.values()
        if self._length == "whole" or not any(a.record.seconds > _WORTH_A_CORE for a in tried):
            return None
        if any(p.outcome != "good" and p.size < size for p in self._probes):
            return None  # it is not likely to be good
        if not self._runner.has_spare_lane(self._resize(size)):
            return None
        following = self.next(hints, Probe(size, "good"))
        return None if following is None or self._too_many_seconds(following) else following

    def run(self, size: int, following: int | None = None) -> None:
        sizes = [size] if following is None else [size, following]
        best = max((p.size for p in self._probes if p.outcome == "good"), default=0)
        # The second only counts if the first is good.
        planned = [(self._trial(n), n > below * _NEAR) for below, n in pairwise([best, *sizes])]
        with closing(self._runner.each(lambda each: self._try(*each), planned)) as tried:
            for each, assessment in zip(sizes, tried, strict=True):
                if self._add(each, assessment).outcome != "good":
                    break

    def _add(self, size: int, assessment: Assessment) -> Probe:
        self._found.assessments[size] = assessment
        self._seconds += assessment.record.seconds
        self._probes.append(self.scales.probe(size, assessment))
        if objection := self.scales.objection(size, assessment)[1]:
            self._found.objections[size] = objection
        return self._probes[-1]

    def _trial(self, size: int) -> Trial:
        raised = (a.record for a in self._found.assessments.values() if a.record.ending == "raised")
        places = frozenset(filter(None, map(place_of_failure, raised)))
        trial = replace(self._resize(size), own_failures=places)
        if self._length != "whole":
            pace = trial.pace.guide() if self._length == "guide" else trial.pace.quick()
            trial = replace(trial.doing(Observe()), pace=pace, examines_workers=False)
        elif self._is_hasty:
            trial = replace(trial, pace=replace(trial.pace, spent=self._seconds))
        if self._limits.effective:
            trial = accumulating(trial, self._limits.effective // size)
        return trial

    def _try(self, trial: Trial, explains: bool) -> Assessment:
        try:
            return self.scales.run(trial, explains)
        except UsageError as refusal:
            if not self._probes:
                raise
            record = Record("usage", str(refusal))
            return Assessment(trial, judge(trial, record), record)

    def conclude(self) -> Search:
        found, (probes, ceiling) = self._found, self._within_reach()
        low, high = bracket(probes)
        found.ceiling = ceiling.size if ceiling else None
        if ceiling and ceiling.cause == "no-effect":
            found.limited_by, found.obstacle = "no-effect", ceiling.size
            return found
        found.size = low.size if low and low.outcome == "good" else None
        if stop := high or (None if low else (probes or self._probes)[0]):
            found.obstacle, found.limited_by = stop.size, self._cause(stop)
        elif found.untried:
            found.limited_by = "time"
        elif ceiling and ceiling.size <= self._sizes[-1]:
            found.limited_by = ceiling.cause
        else:
            whole = found.size == self._limits.effective
            found.limited_by = "effective-batch" if whole else "max"
        return found

    def _within_reach(self) -> tuple[list[Probe], reach.Ceiling | None]:
        tried = self._found.assessments
        runs = {p.size: tried[p.size].activity for p in self._probes if p.outcome == "good"}
        ceiling = reach.ceiling(runs, self._sizes[-1], bool(self._limits.effective))
        return [p for p in self._probes if not ceiling or p.size <= ceiling.size], ceiling

    def _cause(self, probe: Probe) -> Limit:
        if probe.outcome == "over":
            return "fraction" if self._limits.fraction < 1 else "memory"
        idle = probe.size in self._found.objections
        return "dataset" if idle and self._found.size else "error"
