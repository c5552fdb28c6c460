"""From one GPU's timed candidates to its plan."""

from dataclasses import dataclass
from typing import NamedTuple

from trainprobe.commands.plan.budget import (
    VALIDATION_HOST,
    Schedule,
    Work,
    least_work,
    most_work,
    round_up,
)
from trainprobe.commands.plan.candidates import Candidate
from trainprobe.commands.plan.options import PlanOptions, no_length
from trainprobe.commands.plan.shape import is_ambiguous
from trainprobe.commands.plan.written import as_written
from trainprobe.commands.speed.seconds import Parts, Seconds
from trainprobe.commands.verdict.ranks import global_batch
from trainprobe.commands.verdict.ruling import outgrown, undecided
from trainprobe.records.notices import Notice
from trainprobe.records.plan import Cell, Plan, Stage
from trainprobe.records.results import Fit
from trainprobe.records.wording import count
from trainprobe.runner.targets import command_line
from trainprobe.units import format_duration

_ORDER = ("startup", "stages", "training", "input", "validation", "saving", "other", "finish")

_FEW_EPOCHS = 10  # below which a program that counts steps would lose much by rounding to them
_LENGTHS = ("epochs", "steps", "samples")


class Option(NamedTuple):
    """A cell of the grid: the most that fits, or else the least that was asked for."""

    candidate: Candidate
    schedule: Schedule
    work: Work
    fits: bool
    time: Parts


@dataclass
class Planner:
    candidates: list[Candidate]
    asked: PlanOptions
    stages: list[Stage]
    staging: Seconds

    def plan(self) -> Plan:
        rows: list[int | None] = [*self.asked.samples] or [None]
        grid = [(row, c, self._option(c, row)) for row in rows for c in self.candidates]
        options = [option for *_, option in grid if option]
        if fitting := [option for option in options if option.fits]:
            plan = self._recommend(max(fitting, key=lambda o: (*o.work, -o.time.total.likely)))
        elif roomy := [option for option in options if option.candidate.has_room(option.work)]:
            plan = self.too_slow(min(roomy, key=lambda option: option.time.total.high))
        else:
            plan = self._no_room(options)
        plan.grid = [_cell(*entry) for entry in grid]
        return plan

    def quickest(self, plan: Plan) -> tuple[Candidate, float] | None:
        """For the work of another GPU's plan."""
        work = Work(plan.samples or 0, plan.epochs or 1)
        times = [
            (each, self._time(each.schedule, work).total.likely)
            for each in self.candidates
            if each.schedule and each.has_room(work)
        ]
        return min(times, key=lambda pair: pair[1], default=None)

    @property
    def training_seconds(self) -> float:
        return self.asked.budget - self.asked.reserve - self.staging.high

    @property
    def stage_counts(self) -> dict[str, int]:
        return {f"{stage.name.rpartition(':')[2]}_count": stage.samples for stage in self.stages}

    def _time(self, schedule: Schedule, work: Work) -> Parts:
        return schedule.time(work) + Parts(stages=self.staging)

    def _asked(self, candidate: Candidate, samples: int | None) -> tuple[int | None, int | None]:
        """The samples and epochs that are fixed. The other is what the plan finds."""
        schedule, shape, epochs = candidate.schedule, candidate.shape, self.asked.epochs
        assert schedule is not None and shape is not None
        if samples or epochs:
            return samples, epochs
        if schedule.samples and shape.counts_steps and shape.steps.site:
            whole = most_work(schedule, self.training_seconds, schedule.samples, None)
            if whole is None or whole.epochs < _FEW_EPOCHS:
                return None, 1
        if schedule.samples:
            return schedule.samples, None
        if shape.loader is not None:
            raise no_length("The data set is iterable and has no __len__")
        if candidate.assessment.trial.target.kind == "job":
            raise no_length("The Job does not state its samples")
        if not shape.counts_steps:
            raise no_length(f"The loop at {shape.steps.site} does not say how long it is")
        return None, 1  # a program that counts steps is told how many fit

    def _option(self, candidate: Candidate, row: int | None) -> Option | None:
        if (schedule := candidate.schedule) is None:
            return None
        samples, epochs = self._asked(candidate, row)
        most = most_work(schedule, self.training_seconds, samples, epochs, candidate.has_room)
        work = most or least_work(schedule, samples, epochs)
        return Option(candidate, schedule, work, most is not None, self._time(schedule, work))

    def _recommend(self, option: Option) -> Plan:
        candidate, schedule, work, *_ = option
        plan = self.describe(option)
        plan.fits_budget, plan.epochs = True, work.epochs
        samples, epochs = self._asked(candidate, work.samples if self.asked.samples else None)
        if samples and epochs:
            plan.limited_by = "request" if work.samples == self.asked.samples[-1] else "time"
        else:
            in_time = most_work(schedule, self.training_seconds, samples, epochs)
            plan.limited_by = "time" if in_time == work else "memory"
        if plan.limited_by == "memory":
            plan = plan.warned(
                Notice("growth", "Growing memory limits this plan before time does.")
            )
        settings = {"samples": work.samples, "batch_size": plan.batch_size, "epochs": work.epochs}
        if candidate.shape and candidate.shape.counts_steps and plan.batches:
            settings["steps"] = plan.batches
        settings |= self.stage_counts
        plan.settings = {name: value for name, value in settings.items() if value is not None}
        return _with_its_loop(plan, candidate)

    def too_slow(self, option: Option) -> Plan:
        plan = self.describe(option)
        least = round_up(option.time.total.high + self.asked.reserve)
        plan.fits_budget, plan.epochs, plan.smallest_budget_seconds = False, 0, least
        plan.limited_by = "time"
        samples, epochs = option.work
        plan.reason = (
            f"Nothing fits in {format_duration(self.asked.budget)}. The smallest budget that "
            f"would is {format_duration(least)}, for {count(epochs, 'epoch')} of "
            f"{samples:,} samples."
        )
        return plan

    def _no_room(self, options: list[Option]) -> Plan:
        """The smallest size tells most, unless a larger one came closer."""
        least = {id(option.candidate): option.work for option in reversed(options)}
        fits = [
            (each, each.fit_for(least[id(each)]) if id(each) in least else each.assessment.fit)
            for each in self.candidates
        ]
        candidate, fit = min(fits, key=lambda pair: pair[1].severity)
        plan = Plan(**vars(fit))
        plan.batch_size = candidate.batch_size
        if most := candidate.most_epochs:
            plan = outgrown(plan, f"Its memory grows, and lasts for {most} epochs.")
        if plan.verdict == "fits":  # it ran, but could not be timed
            return undecided(plan, "The program gave no steps to time.")
        if plan.verdict != "unknown":
            plan.fits_budget, plan.epochs, plan.limited_by = False, 0, "memory"
        return plan

    def describe(self, option: Option, fit: Fit | None = None) -> Plan:
        candidate, schedule, work, _, time = option
        fit, total = fit or candidate.fit_for(work), time.total
        plan = Plan(**vars(fit))
        plan.batch_size, plan.samples = candidate.batch_size, work.samples
        if fit.world_size:
            activity = candidate.assessment.record.findings
            plan.global_batch_size = global_batch(plan.batch_size, activity)
        plan.batches = schedule.batches_for(work.samples) * work.epochs * schedule.rounds
        plan.total_seconds, plan.total_range_seconds = total.likely, (total.low, total.high)
        plan.parts_seconds = {name: time[name].likely for name in _ORDER}
        plan.parts_seconds["validation"] += time[VALIDATION_HOST].likely
        plan.gpu_only_seconds = time["training"].likely + time["validation"].likely
        in_epochs = max(total.likely - schedule.once.total.likely - self.staging.likely, 0)
        plan.epoch_seconds = in_epochs / (work.epochs * schedule.rounds)
        plan.dataset_samples = schedule.samples
        written = as_written(candidate, self.staging, self.asked.budget - self.asked.reserve)
        plan.as_written_seconds, plan.as_written_fits, plan.as_written_reason = written
        plan.cost = self.asked.cost(fit, total.likely)
        plan.command_line = command_line(candidate.assessment.trial.target)
        plan = plan.warned(*(Notice("time", text) for text in schedule.notes))
        return plan.assuming(*(Notice("time", text) for text in self._assumptions(option)))

    def _assumptions(self, option: Option) -> list[str]:
        fit, known = option.candidate.assessment.fit, option.schedule.samples
        found = []
        if fit.basis == "simulated":
            found.append(
                "Start-up, data loading and stages were timed on this machine. Starting CUDA, "
                "making the weights and writing checkpoints are allowances."
            )
        if missing := [name for name in fit.not_reached if name in ("evaluation", "saving")]:
            found.append(f"No {' or '.join(missing)} was seen, so none is counted.")
        if known and known != option.work.samples:
            found.append(
                f"The program was run with {known:,} samples. Start-up and validation are taken "
                f"to be as long with {option.work.samples:,}."
            )
        return found


def _with_its_loop(plan: Plan, candidate: Candidate) -> Plan:
    """Says which loop was counted, and withdraws settings that might be pasted into another."""
    shape, activity = candidate.shape, candidate.assessment.timed
    assert shape is not None and activity is not None
    if shape.outer is not None and (rounds := shape.outer.parent) is not None:
        text = (
            f"The loop at {rounds.site} repeats the training {shape.rounds:,} times, and each "
            "round is counted with all the epochs."
        )
        plan = plan.warned(Notice("time", text))
    if not is_ambiguous(activity, shape):
        return plan
    plan.counted_loop = str(shape.whole.site)
    plan.settings = {k: v for k, v in plan.settings.items() if k not in _LENGTHS}
    text = (
        f"The plan counts iterations of the loop at {shape.whole.site} at their mean time, which "
        "may not be what a setting of the program does. For a number to paste, mark the setting "
        "with {epochs} or {steps}, as in --set EPOCHS={epochs}."
    )
    return plan.warned(Notice("time", text))


def _cell(samples: int | None, candidate: Candidate, option: Option | None) -> Cell:
    if option is None:
        return Cell(samples, candidate.batch_size, candidate.assessment.fit.verdict)
    total, fit = option.time.total, candidate.fit_for(option.work)
    return Cell(
        samples=option.work.samples,
        batch_size=candidate.batch_size,
        verdict=(fit if candidate.has_room(option.work) else outgrown(fit)).verdict,
        fits=option.fits,
        epochs=option.work.epochs,
        total_seconds=total.likely,
        total_range_seconds=(total.low, total.high),
    )
