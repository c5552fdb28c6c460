"""The answer of `plan`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trainprobe.commands.describe import common
from trainprobe.commands.describe.common import duration_range, size, toned
from trainprobe.commands.describe.ranks import batches, cards
from trainprobe.commands.describe.result import Result
from trainprobe.commands.fit import description as fit_description
from trainprobe.records.plan import Cell, Plan, Rank, Stage
from trainprobe.records.wording import count
from trainprobe.render.blocks import Answer, Block, Code, Note, Notes, Table, Toned, as_details
from trainprobe.units import format_duration

_PARTS = {
    "startup": "start-up",
    "stages": "preparation",
    "input": "waiting for data",
    "other": "the program's own work",
    "finish": "after the last epoch",
}
_LISTED_FAILURES = 3


@dataclass(kw_only=True)
class PlanResult(Result):
    command: str = "plan"
    budget_seconds: float
    reserve_seconds: float = 0.0
    results: list[Plan]
    stages: list[Stage] = field(default_factory=list)
    ranking: list[Rank] = field(default_factory=list)  # the quickest first

    @property
    def exit_status(self) -> int:
        answers = [plan.fits_budget for plan in self.results]
        if any(plan.verdict == "oom" for plan in self.results):
            return 1
        return self.strictly(3 if None in answers else 0 if any(answers) else 1, self.results)

    def blocks(self) -> Iterator[Block]:
        plans = self.results
        detailed = min(plans, key=lambda plan: (plan.fits_budget is not None, not plan.fits_budget))
        yield from (_headline(plan, self) for plan in plans)
        if len(plans) > 1:
            yield fit_description.reasons(plans, detailed, lambda _: "")
        yield from _settings([plan for plan in plans if plan.settings])
        yield from _stages(self.stages)
        for plan in plans:
            yield from as_details(_grid(plan), when=len(plans) > 1)
        yield from as_details(_parts(plans), when=bool(self.ranking))
        yield from fit_description.speed(plans, detailed)
        yield from _ranking(self.ranking)
        yield from as_details(fit_description.over_time(detailed))
        yield from fit_description.failure(detailed)
        remarks = [*_failures(self.stages), *fit_description.remarks(plans, detailed)]
        yield Notes([*remarks, *common.files(self)])


def preview(plan: Plan) -> str:
    if plan.total_seconds is None:
        why = {"oom": "out of memory", "tight": "memory is tight"}.get(plan.verdict, "cannot tell")
        return f"Plan on {cards(plan)}: {why}"
    return f"Plan on {cards(plan)}: {_work(plan) if plan.fits_budget else 'too slow'}"


def _headline(plan: Plan, result: PlanResult) -> Answer:
    where = f" on {cards(plan)} ({plan.basis})"
    is_alone = len(result.results) == 1
    if plan.total_seconds is None:
        return fit_description.headline(plan)
    if not plan.fits_budget:
        answer = Answer("TOO SLOW", "bad", where + _as_written(plan), plan.reason)
        return fit_description.marked(answer, plan, is_alone)
    kept = f", with {format_duration(result.reserve_seconds)} kept" * bool(result.reserve_seconds)
    text = (
        f"About {format_duration(plan.total_seconds)} ({duration_range(plan.total_range_seconds)}) "
        f"of {format_duration(result.budget_seconds)}{kept}, in {size(plan.peak_device_bytes)} of "
        f"{size(plan.capacity_bytes)}."
    )
    if sizes := batches(plan):
        text += f" {sizes}"
    if plan.cost is not None:
        text += f" It costs {_money(plan.cost)}."
    if plan.basis == "simulated" and plan.gpu_only_seconds and is_alone:
        text += f" The GPU alone takes {format_duration(plan.gpu_only_seconds)}."
    first = f"{where}: {_work(plan)}{_as_written(plan)}"
    return fit_description.marked(Answer("FITS", "good", first, text), plan, is_alone)


def _work(plan: Plan) -> str:
    is_part_of_an_epoch = plan.samples != plan.dataset_samples and plan.epochs == 1
    if plan.counted_loop:
        laps = plan.batches if is_part_of_an_epoch else plan.epochs
        work = f"{_count(laps, 'iteration')} of the loop at {plan.counted_loop}"
    elif "steps" in plan.settings and plan.marked_value:
        work = f"{plan.marked_value:,} in {{steps}}"
    elif "steps" in plan.settings and is_part_of_an_epoch:
        work = _count(plan.batches, "step")
    else:
        work = f"{_count(plan.epochs, 'epoch')} of {_count(plan.samples, 'sample')}"
    return f"{work} at batch size {plan.batch_size}"


def _as_written(plan: Plan) -> str:
    if plan.marked_value or plan.total_seconds == plan.as_written_seconds:
        return ""  # the plan is the program as it is written
    if plan.as_written_seconds is None:
        return f". As written, {plan.as_written_reason}" if plan.as_written_reason else ""
    takes = f". As written, it takes {format_duration(plan.as_written_seconds)}"
    if plan.as_written_fits:
        return f"{takes} and fits"
    return f"{takes}: {plan.as_written_reason}" if plan.as_written_reason else takes


def _stages(stages: list[Stage]) -> Iterator[Block]:
    rows = [
        (
            stage.name,
            f"{stage.samples:,}",
            format_duration(stage.total_seconds),
            format_duration(stage.seconds_per_sample),
            f"{sum(stage.failures.values()):,} of {stage.calls:,}",
        )
        for stage in stages
    ]
    if rows:
        yield Table(["Stage", "samples", "time", "each", "failed"], rows)


def _failures(stages: list[Stage]) -> Iterator[Note]:
    for stage in stages:
        if not stage.samples:
            yield Note("Warning", f"{stage.name} makes no sample in the time that it has.", "warn")
        for cause, times in list(stage.failures.items())[:_LISTED_FAILURES]:
            text = f"{times:,} of {stage.calls:,} calls of {stage.name} {cause}."
            yield Note("Failed", text, "warn")


def _grid(plan: Plan) -> Iterator[Block]:
    """A column for each batch size. The cells come row by row."""
    if len(plan.grid) < 2:
        return
    sizes = list(dict.fromkeys(cell.batch_size for cell in plan.grid))
    rows = [plan.grid[at : at + len(sizes)] for at in range(0, len(plan.grid), len(sizes))]
    if len(rows) == 1:
        listed = [(c.batch_size, _figure(c.samples), _figure(c.epochs), _cell(c)) for c in rows[0]]
        yield Table([f"Batch on {cards(plan)}", "samples", "epochs", "slow end"], listed)
        return
    counted = len({cell.epochs for cell in plan.grid if cell.epochs}) > 1
    lines = [[_figure(row[0].samples), *(_cell(cell, counted) for cell in row)] for row in rows]
    yield Table([f"Slow end on {cards(plan)}, samples", *(f"batch {n}" for n in sizes)], lines)


def _cell(cell: Cell, with_epochs: bool = False) -> Toned:
    if cell.verdict != "fits" or cell.total_range_seconds is None:
        return toned(cell.verdict)
    time = format_duration(cell.total_range_seconds[1])
    if not cell.fits:
        return Toned(f"{time} over", "bad")
    return Toned(
        f"{_count(cell.epochs, 'epoch')}, {time}" if with_epochs else f"{time} fits", "good"
    )


def _parts(plans: list[Plan]) -> Iterator[Block]:
    timed = [plan for plan in plans if plan.parts_seconds]
    if not timed:
        return
    rows = [
        [_PARTS.get(name, name), *(format_duration(plan.parts_seconds[name]) for plan in timed)]
        for name in timed[0].parts_seconds
        if any(plan.parts_seconds[name] > 1e-3 * (plan.total_seconds or 0) for plan in timed)
    ]
    rows.append(["total", *(format_duration(plan.total_seconds or 0) for plan in timed)])
    rows.append(["one epoch", *(format_duration(plan.epoch_seconds or 0) for plan in timed)])
    yield Table(["Time", *(cards(plan) for plan in timed)], rows)


def _ranking(ranks: list[Rank]) -> Iterator[Block]:
    if not ranks:
        return
    priced = any(each.cost is not None for each in ranks)
    rows = [
        (
            cards(each),
            format_duration(each.total_seconds),
            each.time_rank,
            *(_money(each.cost), each.cost_rank or "-") * priced,
        )
        for each in ranks
    ]
    work = f"{_count(ranks[0].epochs, 'epoch')} of {_count(ranks[0].samples, 'sample')}"
    work = f"{ranks[0].marked_value:,} in the mark" if ranks[0].marked_value else work
    yield Table([work, "time", "rank", *("cost", "rank") * priced], rows)


def _settings(plans: list[Plan]) -> Iterator[Block]:
    """Lines to paste, or one table for several cards."""
    if len(plans) > 1:
        each = [(plan, _constants(plan)) for plan in plans]
        names = list(dict.fromkeys(name for _, constants in each for name in constants))
        rows = [
            (cards(plan), *(constants.get(name, "-") for name in names), plan.command_line)
            for plan, constants in each
        ]
        yield Table(["Settings", *names, "command"], rows, words=[len(names) + 1])
    elif plans:
        where, command = cards(plans[0]), plans[0].command_line
        lines = [f"{name} = {value}" for name, value in _constants(plans[0]).items()]
        yield Code("\n".join([f"# {where}: {command}", *lines]) if lines else command)


def _constants(plan: Plan) -> dict[str, int]:
    """A marked value stands in the command already, and the program may have no such constant."""
    marked = ("epochs", "steps") if plan.marked_value else ()
    return {name.upper(): value for name, value in plan.settings.items() if name not in marked}


def _count(number: int | None, noun: str) -> str:
    return f"all {noun}s" if number is None else count(number, noun)


def _figure(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _money(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.4f}"
