"""The batch sizes that a plan chooses among, each run and timed on one GPU."""

from dataclasses import dataclass, field, replace

from trainprobe.commands.plan.budget import Schedule, Work
from trainprobe.commands.plan.options import PlanOptions
from trainprobe.commands.plan.schedule import Feeding, schedule_of
from trainprobe.commands.plan.shape import Shape, shape_of
from trainprobe.commands.search import reach
from trainprobe.commands.search.limits import Limits
from trainprobe.commands.search.search import search
from trainprobe.commands.speed.timed import timed, with_loader_timing
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.commands.verdict.growth import Length
from trainprobe.commands.verdict.judge import judge
from trainprobe.commands.verdict.ruling import undecided, with_memory_of
from trainprobe.records.changes import Size, has_placeholder
from trainprobe.records.results import Fit
from trainprobe.records.trial import Observe, TimingOptions, Trial
from trainprobe.runner.runner import Runner
from trainprobe.runner.startup import import_seconds

_SLOWER_SIZES = 2  # to try, on the way down from the largest, before giving up on smaller ones


@dataclass
class Candidate:
    size: int | None  # None for the target as it was given
    assessment: Assessment
    schedule: Schedule | None = None  # None if it cannot be planned, as its fit then explains
    shape: Shape | None = None
    most_epochs: int | None = None  # where it was seen to run out of memory after more
    _judged: dict[Work, Fit] = field(default_factory=dict)

    @property
    def batch_size(self) -> int | None:
        loader = self.shape and self.shape.loader
        return self.size or (loader and loader.batch_size) or self.assessment.fit.batch_size

    def has_room(self, work: Work) -> bool:
        if self.most_epochs and work.epochs > self.most_epochs:
            return False
        batches = self.schedule.batches_for(work.samples) * work.epochs if self.schedule else 0
        lasting = (g for g in self.assessment.fit.growth if g.phase == "training")
        if any(g.outlives_epoch and batches > g.iterations_that_fit for g in lasting):
            return False  # which spares a search most of its judging
        return self.fit_for(work).verdict == "fits"

    def fit_for(self, work: Work) -> Fit:
        """The verdict on a run of this length, which matters where memory grows."""
        if not self.assessment.fit.growth or self.schedule is None:
            return self.assessment.fit
        if work not in self._judged:
            self._judged[work] = self._judge(work, self.schedule.batches_for(work.samples))
        return self._judged[work]

    def _judge(self, work: Work, batches: int) -> Fit:
        fit, record = self.assessment.fit, self.assessment.record
        new = judge(self.assessment.trial, record, None, Length(work.epochs, batches))
        return with_memory_of(fit, new)


def find_candidates(
    runner: Runner, trial: Trial, asked: PlanOptions, timing: TimingOptions
) -> list[Candidate]:
    """At least one, smallest first."""

    def run(size: int | None, known: Assessment | None = None) -> Candidate:
        sized = trial if size is None else Size(size).apply(trial)
        first = known or _assess(runner, sized, timing)
        found, used = _before_it_overflows(runner, Candidate(size, first), timing)
        _add_schedule(runner, found, asked, used)
        return found

    if asked.batch_sizes or not has_placeholder(trial.target):
        given = [run(size) for size in asked.batch_sizes] or [run(None)]
        if trial.gpu and all(each.assessment.fit.verdict == "oom" for each in given):
            _explain(runner, given[0])
        return given
    searched = search(runner, trial, Limits(max=max(asked.samples, default=None)), epochs=1)
    if searched.size is None:
        size = searched.obstacle or min(searched.assessments)
        refused = Candidate(size, searched.assessments[size])
        if refused.assessment.fit.verdict == "fits":
            _refuse(refused, searched.objections.get(size, "The placeholder changes nothing."))
        return [refused]
    found = [run(searched.size, searched.chosen)]
    for power in reversed(range((searched.size - 1).bit_length())):
        quickest = min(range(len(found)), key=lambda place: sample_seconds(found[place]))
        if len(found) - 1 - quickest >= _SLOWER_SIZES:
            break
        known = searched.assessments.get(1 << power)
        found.append(run(1 << power, None if known and known.trial.pace.is_guide else known))
    return found[::-1]


def as_given(
    runner: Runner, trial: Trial, size: int | None, asked: PlanOptions, timing: TimingOptions
) -> Candidate:
    """Judged at the program's own length."""
    found = Candidate(size, assess(runner, with_loader_timing(trial, timing), None))
    _add_schedule(runner, found, asked, timing)
    return found


def _assess(runner: Runner, trial: Trial, timing: TimingOptions) -> Assessment:
    """For one epoch, the least that can be planned. `Candidate.fit_for` judges longer runs."""
    return assess(runner, with_loader_timing(replace(trial, explain_oom=False), timing), 1)


def _explain(runner: Runner, smallest: Candidate) -> None:
    """Learn how much memory it would take."""
    if not smallest.assessment.fit.peak_device_bytes:
        trial = replace(smallest.assessment.trial, explain_oom=True, task=Observe())
        smallest.assessment = assess(runner, trial, 1)


def _before_it_overflows(
    runner: Runner, found: Candidate, timing: TimingOptions
) -> tuple[Candidate, TimingOptions]:
    """A program that ran out of memory after some epochs may still run fewer."""
    if found.assessment.fit.verdict != "oom":
        return found, timing
    completed = _epochs_run(found.assessment)
    for most in range(completed - 1, max(completed - 3, 0), -1):
        shorter = replace(timing, most_epochs=most)
        again = _assess(runner, found.assessment.trial, shorter)
        if again.fit.verdict == "fits":
            return Candidate(found.size, again, most_epochs=_epochs_run(again)), shorter
    return found, timing


def _epochs_run(assessment: Assessment) -> int:
    shape = assessment.record.findings and shape_of(assessment.record.findings)
    return shape.outer.ran if shape and shape.outer else 0


def _add_schedule(
    runner: Runner, found: Candidate, asked: PlanOptions, timing: TimingOptions
) -> None:
    if found.assessment.fit.verdict == "unknown" and not found.assessment.fit.growth:
        return
    found.assessment = timed(runner, found.assessment, asked.cpus, timing)
    trial, fit, activity = found.assessment.trial, found.assessment.fit, found.assessment.timed
    if activity is None:
        return
    shape = shape_of(activity)
    samples = shape.loader.samples if shape and shape.loader else None
    if found.size and samples and samples < found.size:
        _refuse(found, f"The data set has only {samples:,} samples, so this size was not run.")
    elif shape is None or reach.never_trained(activity):
        _refuse(found, "The program did not take two steps, so there is no pace to plan with.")
    elif found.size and fit.verdict != "oom" and reach.fell_back(activity, found.size):
        _refuse(found, "It caught an out-of-memory error, so this size did not run.")
    elif fit.step_seconds is None and trial.gpu:
        _refuse(found, f"There is no step time on {fit.gpu} to plan with.")
    else:
        found.shape = shape
        feeding = Feeding(asked.cpus, asked.loader_rate)
        found.schedule = schedule_of(activity, shape, trial.gpu, import_seconds(trial), feeding)


def _refuse(found: Candidate, reason: str) -> None:
    found.assessment = replace(found.assessment, fit=undecided(found.assessment.fit, reason))


def sample_seconds(candidate: Candidate) -> float:
    schedule = candidate.schedule
    return schedule.batch.total.likely / schedule.batch_size if schedule else float("inf")
