"""The search for the largest size: each one is a whole trial, from clean state."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trainprobe.commands.search import reach
from trainprobe.commands.search.accumulation import accumulating
from trainprobe.commands.search.limits import Limits
from trainprobe.commands.search.sizes import Outcome, Probe, bracket, next_size
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.commands.verdict.doubting import place_of_failure
from trainprobe.commands.verdict.judge import judge
from trainprobe.commands.verdict.room import wanted_room
from trainprobe.commands.verdict.ruling import with_capacity
from trainprobe.errors import UsageError
from trainprobe.records.activity import Activity
from trainprobe.records.batch import Limit
from trainprobe.records.changes import Size
from trainprobe.records.record import Record
from trainprobe.records.trial import Observe, Trial
from trainprobe.runner.runner import Runner

REAL_SHARE = 0.95  # a measured verdict has no margin of its own, and no two real runs are alike
_FIXED = ("weights", "optimizer_state", "context")
_COSTLY = ("timeout", "host-memory", "unsupported")  # not worth narrowing down
Length = Literal["guide", "quick", "whole"]

_NEAR = 1.15  # this close to a good size, what an overrun would have needed adds nothing


@dataclass
class Search:
    """What a search found. `size` is None if no size is good."""

    assessments: dict[int, Assessment] = field(default_factory=dict)  # in the order of running
    objections: dict[int, str] = field(default_factory=dict)  # to sizes whose verdict is fits
    size: int | None = None
    limited_by: Limit = "error"
    obstacle: int | None = None  # the size that stopped it, or that best shows why none is good
    ceiling: int | None = None  # the size of the data set, or where memory stopped growing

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
) -> Search:
    """The largest size with the verdict `fits`, and what rules out the next.

    `resize` makes the trial for a size, if no placeholder does. `known` is an earlier trial
    and its size, to start the curve from.
    """
    resize = resize or (lambda size: Size(size).apply(trial))
    searcher = _Searcher(runner, resize, limits, epochs)
    hints = [searcher.probe(*known)] if known else []
    while True:
        while (size := searcher.next(hints)) is not None:
            searcher.run(size)
        found = searcher.conclude()
        if searcher.confirms(found):
            return searcher.conclude()


class _Searcher:
    def __init__(
        self, runner: Runner, resize: Callable[[int], Trial], limits: Limits, epochs: float | None
    ) -> None:
        self._runner = runner
        self._resize = resize
        self._limits = limits
        self._epochs = epochs
        self._sizes = limits.sizes()
        self._found = Search()
        self._probes: list[Probe] = []
        self._capacity: int | None = None  # of a real device
        # Each serves until a longer run has overturned what its trials showed.
        self._length: Length = "guide" if resize(self._sizes[0]).pace.effort >= 1 else "whole"

    def confirms(self, found: Search) -> bool:
        """Run the size in full, if it has not been. False if the search must go on."""
        if (size := found.size) is None:
            return not (found.obstacle and self._was_stopped(found.obstacle) and self._lengthen())
        before, whole = found.assessments[size], self._resize(size).pace
        if before.trial.pace.effort >= whole.effort:
            return True
        if before.fit.complete and not any(loop.workers for loop in before.activity.loops):
            trial = replace(before.trial, pace=whole, examines_workers=True)
            found.assessments[size] = replace(before, trial=trial)
            return True
        was_stopped, self._length = self._was_stopped(size), "whole"
        self._probes = [probe for probe in self._probes if probe.size != size]
        self.run(size)
        if self._probes[-1].outcome == "good":
            return True
        if was_stopped and found.assessments[size].fit.peak_phase != before.fit.peak_phase:
            self._length = "quick"  # which gets to that phase too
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

    def _is_level(self) -> bool:
        """Then the size may matter only to a part of the program that the guides did not get to."""
        good = (self._found.assessments[p.size] for p in self._probes if p.outcome == "good")
        ends = sorted(good, key=lambda each: each.fit.peak_allocated_bytes or 0)
        return (
            len(ends) > 1 and ends[0].fit.peak_allocated_bytes == ends[-1].fit.peak_allocated_bytes
        )

    def next(self, hints: Sequence[Probe]) -> int | None:
        ceiling = self._within_reach()[1]
        if self._is_level() or (ceiling and ceiling.cause != "dataset"):
            self._lengthen()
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
        return next_size(probes, sizes, hints, sorted(filter(None, samples)))

    def run(self, size: int) -> None:
        raised = (a.record for a in self._found.assessments.values() if a.record.ending == "raised")
        places = frozenset(filter(None, map(place_of_failure, raised)))
        trial = replace(self._resize(size), own_failures=places)
        if self._length != "whole":
            pace = trial.pace.guide() if self._length == "guide" else trial.pace.quick()
            trial = replace(trial.doing(Observe()), pace=pace, examines_workers=False)
        if self._limits.effective:
            trial = accumulating(trial, self._limits.effective // size)
        best = max((p.size for p in self._probes if p.outcome == "good"), default=0)
        try:
            if trial.gpu is None:
                assessment = self._measure(trial)
            else:
                trial = replace(trial, explain_oom=size > best * _NEAR)
                assessment = assess(self._runner, trial, self._epochs)
                explained = replace(assessment.trial, explain_oom=True)
                assessment = replace(assessment, trial=explained)
        except UsageError as refusal:
            if not self._probes:
                raise
            record = Record("usage", str(refusal))
            assessment = Assessment(trial, judge(trial, record), record)
        self._found.assessments[size] = assessment
        self._probes.append(self.probe(size, assessment))
        if objection := self._objection(size, assessment)[1]:
            self._found.objections[size] = objection

    def probe(self, size: int, assessment: Assessment) -> Probe:
        fit, outcome = assessment.fit, self._objection(size, assessment)[0]
        peak, capacity = fit.peak_device_bytes, fit.capacity_bytes
        partial = fit.basis == "measured" and outcome != "good"
        if (
            not peak
            or not capacity
            or outcome == "error"
            or partial
            or _fell_back(size, assessment)
        ):
            return Probe(size, outcome)
        if fit.basis == "measured":
            load = _steady_peak(assessment.activity) / self._budget(capacity)
        else:
            load = wanted_room(fit, assessment.activity) / capacity
            if self._limits.fraction < 1:
                load = max(load, peak / self._limits.fraction / capacity)
        fixed = sum(fit.breakdown_bytes.get(name, 0) for name in _FIXED)
        return Probe(size, outcome, load, load * fixed / peak)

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

    def _objection(self, size: int, assessment: Assessment) -> tuple[Outcome, str]:
        fit, activity = assessment.fit, assessment.activity
        if fit.verdict != "fits":
            return "error" if fit.verdict == "unknown" else "over", ""
        if reach.never_trained(activity):
            return "error", "It never stepped its optimizer. Is there less data than one batch?"
        if reach.fell_back(activity, size):
            return "over", "It caught an out-of-memory error, so this size did not run."
        allowed = self._limits.fraction * (fit.capacity_bytes or 0)
        if fit.basis == "simulated" and (fit.peak_device_bytes or 0) > allowed:
            return "over", f"It takes more than {self._limits.fraction * 100:g}% of the memory."
        return "good", ""

    def _cause(self, probe: Probe) -> Limit:
        if probe.outcome == "over":
            return "fraction" if self._limits.fraction < 1 else "memory"
        idle = probe.size in self._found.objections
        return "dataset" if idle and self._found.size else "error"

    def _budget(self, capacity: int) -> int:
        return int(capacity * min(self._limits.fraction, REAL_SHARE))

    def _measure(self, trial: Trial) -> Assessment:
        """Run under a cap. Peaks alone would mislead: caches and cuDNN take whatever is free."""
        if self._capacity is None:
            first = assess(self._runner, trial, self._epochs)
            self._capacity = capacity = first.fit.capacity_bytes
            peak = first.fit.peak_device_bytes or 0
            if not capacity or first.fit.verdict != "fits" or peak <= self._budget(capacity):
                return first
            return self._measure(trial)
        capped = replace(trial, memory_bytes=self._budget(self._capacity))
        assessment = assess(self._runner, capped, self._epochs)
        return replace(assessment, trial=trial, fit=with_capacity(assessment.fit, self._capacity))


def _fell_back(size: int, assessment: Assessment) -> bool:
    activity = assessment.activity
    return assessment.fit.verdict != "oom" and reach.fell_back(activity, size)


def _steady_peak(activity: Activity) -> int:
    """Without the first step, in which cudnn.benchmark tries out its largest workspaces."""
    spans = [span for span in activity.spans if span.update] or activity.spans
    return max(span.end.peak_allocated + span.end.outside for span in spans)
