"""The largest value of the program's own {epochs} or {steps} that fits, confirmed by a run."""

from dataclasses import dataclass, field

from trainprobe.commands.plan.budget import Work, Written
from trainprobe.commands.plan.candidates import Candidate, as_given, find_candidates, sample_seconds
from trainprobe.commands.plan.recommend import Option, Planner
from trainprobe.commands.speed.seconds import Parts
from trainprobe.commands.verdict.ruling import undecided
from trainprobe.records.changes import RunLength, Size, has_placeholder
from trainprobe.records.notices import Notice
from trainprobe.records.plan import Plan
from trainprobe.records.record import activity_of
from trainprobe.records.trial import TimingOptions, Trial
from trainprobe.runner.runner import Runner

_FIRST = {"epochs": 2, "steps": 100}
_LEAP, _MOST_LEAPS = 32, 3  # from a value that was too small to train with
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

    @property
    def candidates(self) -> list[Candidate]:
        return list(self.runs.values())[-1:]

    def plan(self) -> Plan:
        value: int | None = _FIRST[self.unit]
        if has_placeholder(self.trial.target):
            value = self._choose_a_size(_FIRST[self.unit])
        while value and value not in self.runs and len(self.runs) < _MOST_RUNS:
            self._run(value)
            value = self._next()
        return self._answer()

    def quickest(self, plan: Plan) -> tuple[Candidate, float] | None:
        """For the value in another GPU's plan."""
        value = plan.marked_value or 1
        if not any(run.assessment.fit.verdict == "fits" for run in self.runs.values()):
            return None
        found = self.runs.get(value) or self._run(value)
        if found.assessment.fit.verdict != "fits" or (time := self._time(value)) is None:
            return None
        return found, (time.total + self.planner.staging).likely

    def _run(self, value: int) -> Candidate:
        trial = RunLength(self.unit, value).apply(self.trial)
        self.runs[value] = as_given(self.runner, trial, self.size, self.planner.asked, self.timing)
        return self.runs[value]

    def _choose_a_size(self, value: int) -> int:
        """Returns the value with which the sizes were compared."""
        for leaps in range(_MOST_LEAPS + 1):
            short = RunLength(self.unit, value).apply(self.trial)
            found = find_candidates(self.runner, short, self.planner.asked, self.timing)
            if leaps == _MOST_LEAPS or not all(map(_is_too_short, found)):
                break
            value *= _LEAP
        roomy = [each for each in found if each.assessment.fit.verdict == "fits"]
        self.size = min(roomy or found[:1], key=sample_seconds).size or 1
        self.trial = Size(self.size).apply(self.trial)
        return value

    def _written(self, value: int) -> Written | None:
        """A run whose end is not known goes on from the longest shorter one, at its own pace."""
        if (schedule := self.runs[value].schedule) is None or schedule.written:
            return schedule.written if schedule else None
        ended = {v: r.schedule.written for v, r in self.runs.items() if r.schedule and v < value}
        shorter = max((v for v in ended if ended[v]), default=0)
        if (known := ended.get(shorter)) is None:
            return None
        more = round(known.batches * (value / shorter - 1))
        epochs = more / schedule.batches if schedule.batches else 0
        time = known.time + schedule.batch * more + schedule.epoch * epochs
        return Written(time, known.batches + more)

    def _time(self, value: int) -> Parts | None:
        return written.time if (written := self._written(value)) else None

    def _fits(self, value: int) -> bool:
        time, verdict = self._time(value), self.runs[value].assessment.fit.verdict
        in_time = time is not None and time.total.high <= self.planner.training_seconds
        return in_time and verdict == "fits"

    def _next(self) -> int | None:
        if all(map(_is_too_short, self.runs.values())):
            return max(self.runs) * _LEAP if len(self.runs) <= _MOST_LEAPS else None
        if self._changes_nothing():
            return None
        good = max(filter(self._fits, self.runs), default=0)
        failed = (v for v in self.runs if v > good and not _is_too_short(self.runs[v]))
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
        slope = time.without("startup", "finish").total.high / value
        for other, its_time in others:
            if max(other, value) >= 2 * min(other, value):  # nearer ones differ mostly by noise
                slope = (time.total.high - its_time.total.high) / (value - other)
                break
        if slope <= 0:
            return max(self.runs) * _LEAP
        return int(value + (seconds - time.total.high) // slope)

    def _changes_nothing(self) -> bool:
        records = [self.runs[value].assessment.record for value in sorted(self.runs)]
        steps = {activity_of(record).position.step for record in records}
        ended = all(record.ending == "finished" for record in records)
        return ended and len(steps) == 1 and max(self.runs) >= 4 * min(self.runs)

    def _answer(self) -> Plan:
        mark, fitting = f"{{{self.unit}}}", list(filter(self._fits, self.runs))
        trained = [value for value, run in self.runs.items() if not _is_too_short(run)]
        value = max(fitting) if fitting else min(trained or self.runs)
        found, written = self.runs[value], self._written(value)
        fit = found.assessment.fit
        if trained and self._changes_nothing():
            return undecided(Plan(**vars(fit)), f"The number in {mark} does not change the run.")
        if fit.verdict in ("oom", "tight"):
            return Plan(**vars(fit), fits_budget=False, epochs=0, limited_by="memory")
        if fit.verdict == "unknown":
            return Plan(**vars(fit))
        if written is None:
            return undecided(Plan(**vars(fit)), _endless(mark, value))
        option = self._option(value, written)
        if not fitting:
            return self.planner.too_slow(option)
        plan = self.planner.describe(option, fit)
        plan.fits_budget, plan.marked_value, plan.epochs = True, value, option.work.epochs
        larger = [run.assessment.fit.verdict for v, run in self.runs.items() if v > value]
        plan.limited_by = "memory" if {"oom", "tight"} & {*larger} else "time"
        plan.settings = {self.unit: value} | ({"batch_size": self.size} if self.size else {})
        plan.settings |= self.planner.stage_counts
        plan.batches = written.batches
        return plan if option.schedule.written else plan.warned(_extended(value))

    def _option(self, value: int, written: Written) -> Option:
        found = self.runs[value]
        schedule, shape = found.schedule, found.shape
        assert schedule is not None and shape is not None
        batches = max(written.batches // schedule.rounds, 1)
        work = Work(batches * schedule.batch_size, 1)
        if self.unit == "epochs":
            work = Work(schedule.samples or max(work.samples // value, 1), value)
        elif shape.outer and schedule.samples and schedule.batches:
            work = Work(schedule.samples, max(round(batches / schedule.batches), 1))
        time = written.time + Parts(stages=self.planner.staging)
        return Option(found, schedule, work, True, time)


def _is_too_short(run: Candidate) -> bool:
    """It ended without two steps, as when the value is less than one rollout."""
    record = run.assessment.record
    return record.ending == "finished" and len(activity_of(record).steps) < 2


def _extended(value: int) -> Notice:
    text = (
        f"The run with {value:,} was cut short, so its time is that of a shorter run, extended at "
        "the pace of this one. Pass --thorough to run it to its end."
    )
    return Notice("time", text)


def _endless(mark: str, value: int) -> str:
    return (
        f"With {value:,} in {mark}, the run did not reach its end in the time limit, and nothing "
        "says how long its loop is. Pass --thorough."
    )
