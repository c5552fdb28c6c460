"""The largest value of the program's own {epochs} or {steps} that fits, confirmed by a run."""

from dataclasses import dataclass, field

from trainprobe.commands.plan.budget import Work
from trainprobe.commands.plan.candidates import Candidate, as_given, find_candidates, sample_seconds
from trainprobe.commands.plan.recommend import Option, Planner
from trainprobe.commands.speed.seconds import Parts
from trainprobe.commands.verdict.ruling import undecided
from trainprobe.records.changes import RunLength, Size, has_placeholder
from trainprobe.records.plan import Plan
from trainprobe.records.trial import TimingOptions, Trial
from trainprobe.runner.runner import Runner

_FIRST = {"epochs": 2, "steps": 100}
_LEAP = 32  # from a value that was too small to train with
_AIM, _NEAR = 0.98, 0.93  # of the time there is
_MOST_RUNS = 8


@dataclass
class LengthSearch:
    """Knows nothing of the program's loops: it only compares whole runs."""

    runner: Runner
    trial: Trial
    unit: str
    planner: Planner
    timing: TimingOptions
    size: int | None = None
    runs: dict[int, Candidate] = field(default_factory=dict)

    def plan(self) -> Plan:
        value: int | None = _FIRST[self.unit]
        if has_placeholder(self.trial.target):
            self._choose_a_size(_FIRST[self.unit])
        while value and value not in self.runs and len(self.runs) < _MOST_RUNS:
            trial = RunLength(self.unit, value).apply(self.trial)
            asked = self.planner.asked
            self.runs[value] = as_given(self.runner, trial, self.size, asked, self.timing)
            value = self._next()
        return self._answer()

    def _choose_a_size(self, value: int) -> None:
        short = RunLength(self.unit, value).apply(self.trial)
        found = find_candidates(self.runner, short, self.planner.asked, self.timing)
        roomy = [each for each in found if each.assessment.fit.verdict == "fits"]
        self.size = min(roomy or found[:1], key=sample_seconds).size or 1
        self.trial = Size(self.size).apply(self.trial)

    def _time(self, value: int) -> Parts | None:
        schedule = self.runs[value].schedule
        return schedule.as_written() if schedule else None

    def _fits(self, value: int) -> bool:
        time, verdict = self._time(value), self.runs[value].assessment.fit.verdict
        in_time = time is not None and time.total.high <= self.planner.training_seconds
        return in_time and verdict == "fits"

    def _is_too_short(self, value: int) -> bool:
        """It ended without two steps, as when the value is less than one rollout."""
        record = self.runs[value].assessment.record
        return record.ending == "finished" and len(record.findings.steps) < 2  # type: ignore[union-attr]

    def _next(self) -> int | None:
        if all(map(self._is_too_short, self.runs)):
            return max(self.runs) * _LEAP if len(self.runs) < 4 else None
        if self._changes_nothing():
            return None
        good = max(filter(self._fits, self.runs), default=0)
        failed = (v for v in self.runs if v > good and not self._is_too_short(v))
        bad, seconds = min(failed, default=None), self.planner.training_seconds
        if good and (time := self._time(good)) and time.total.high >= _NEAR * seconds:
            return None
        guess = self._guess(_AIM * seconds) if self.unit == "steps" else self._guess(seconds)
        if bad is not None and (guess is None or guess >= bad):  # memory or an error stops it
            guess = (good + bad) // 2
        return max(guess, 1) if guess is not None and (guess > good or not good) else None

    def _guess(self, seconds: float) -> int | None:
        """On the line through the two runs that came nearest."""
        timed = [(v, time) for v in self.runs if (time := self._time(v))]
        if not timed:
            return None
        (value, time), *others = sorted(timed, key=lambda run: abs(run[1].total.high - seconds))
        slope = time.without("startup").total.high / value
        for other, its_time in others:
            if max(other, value) >= 2 * min(other, value):  # nearer ones differ mostly by noise
                slope = (time.total.high - its_time.total.high) / (value - other)
                break
        if slope <= 0:
            return max(self.runs) * _LEAP
        return int(value + (seconds - time.total.high) // slope)

    def _changes_nothing(self) -> bool:
        records = [self.runs[value].assessment.record for value in sorted(self.runs)]
        steps = {record.findings and record.findings.position.step for record in records}
        ended = all(record.ending == "finished" for record in records)
        return ended and len(steps) == 1 and max(self.runs) >= 4 * min(self.runs)

    def _answer(self) -> Plan:
        mark, fitting = f"{{{self.unit}}}", list(filter(self._fits, self.runs))
        trained = [value for value in self.runs if not self._is_too_short(value)]
        value = max(fitting) if fitting else min(trained or self.runs)
        found, time = self.runs[value], self._time(value)
        fit = found.assessment.fit
        if trained and self._changes_nothing():
            return undecided(Plan(**vars(fit)), f"The number in {mark} does not change the run.")
        if fit.verdict in ("oom", "tight"):
            return Plan(**vars(fit), fits_budget=False, epochs=0, limited_by="memory")
        if fit.verdict == "unknown":
            return Plan(**vars(fit))
        if time is None:
            return undecided(Plan(**vars(fit)), _endless(mark, value))
        option = self._option(value, time)
        if not fitting:
            return self.planner.too_slow(option)
        plan = self.planner.describe(option, fit)
        plan.fits_budget, plan.marked_value, plan.epochs = True, value, option.work.epochs
        larger = [run.assessment.fit.verdict for v, run in self.runs.items() if v > value]
        plan.limited_by = "memory" if {"oom", "tight"} & {*larger} else "time"
        plan.settings = {self.unit: value} | ({"batch_size": self.size} if self.size else {})
        return plan

    def _option(self, value: int, time: Parts) -> Option:
        found = self.runs[value]
        schedule, shape = found.schedule, found.shape
        assert schedule is not None and shape is not None
        epochs = round(shape.outer.iterations / shape.rounds) if shape.outer else 1
        samples = schedule.samples if shape.outer else None
        work = Work(samples or shape.steps.iterations * schedule.batch_size, max(epochs, 1))
        if self.unit == "epochs":
            work = Work(schedule.samples or work.samples, value)
        return Option(found, schedule, work, True, time + Parts(stages=self.planner.staging))


def _endless(mark: str, value: int) -> str:
    return (
        f"With {value:,} in {mark}, the run did not reach its end in the time limit, and nothing "
        "says how long its loop is. Pass --thorough."
    )
