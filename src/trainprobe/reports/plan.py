"""The answer of `plan`, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from trainprobe.data.plan import Cell, Plan, PlanResult, Rank, Stage
from trainprobe.reports import fit as fit_report
from trainprobe.reports.ranks import batches, cards
from trainprobe.reports.text import COLOURS, files_note, notes, plain, size, table
from trainprobe.units import format_duration

_PARTS = {
    "startup": "start-up",
    "stages": "preparation",
    "input": "waiting for data",
    "other": "between epochs",
    "finish": "after the last epoch",
}
_LISTED_FAILURES = 3


def show_plan(result: PlanResult) -> RenderableType:
    plans = result.results
    detailed = min(plans, key=lambda plan: (plan.fits_budget is not None, not plan.fits_budget))
    parts: list[RenderableType] = [_headline(plan, result) for plan in plans]
    parts += _stages(result.stages)
    for plan in plans:
        parts += _grid(plan)
    parts += [*_parts(plans), *fit_report.speed([*plans], detailed), *_ranking(result.ranking)]
    parts += fit_report.failure(detailed)
    remarks = [*_failures(result.stages), *fit_report.remarks([*plans], detailed)]
    parts.append(notes([*remarks, *files_note(result)]))
    parts += [_settings(plan) for plan in plans if plan.settings]
    return Group(*parts)


def _headline(plan: Plan, result: PlanResult) -> Text:
    where = f" on {cards(plan)} ({plan.basis})"
    if plan.total_seconds is None:
        return fit_report.headline(plan)
    if not plan.fits_budget:
        return Text.assemble(plain("TOO SLOW", "bold red"), plain(f"{where}\n{plan.reason}"))
    if "steps" in plan.settings and not plan.dataset_samples and plan.epochs == 1:
        work = _count(plan.batches, "step")
    else:
        work = f"{_count(plan.epochs, 'epoch')} of {_count(plan.samples, 'sample')}"
    kept = f", with {format_duration(result.reserve_seconds)} kept" * bool(result.reserve_seconds)
    text = (
        f"{where}: {work} at batch size {plan.batch_size}\n"
        f"About {format_duration(plan.total_seconds)} ({_range(plan.total_range_seconds)}) of "
        f"{format_duration(result.budget_seconds)}{kept}, in {size(plan.peak_device_bytes)} of "
        f"{size(plan.capacity_bytes)}."
    )
    if sizes := batches(plan):
        text += f" {sizes}"
    if plan.cost is not None:
        text += f" It costs {_money(plan.cost)}."
    if plan.as_written_seconds:
        text += f"\nAs it is written, the program takes {format_duration(plan.as_written_seconds)}."
    return Text.assemble(plain("FITS", "bold green"), plain(text))


def _stages(stages: list[Stage]) -> Iterator[RenderableType]:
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
        yield table(["Stage", "samples", "time", "each", "failed"], rows)


def _failures(stages: list[Stage]) -> Iterator[tuple[str, str, str]]:
    for stage in stages:
        if not stage.samples:
            yield "Warning", "yellow", f"{stage.name} makes no sample in the time that it has."
        for cause, count in list(stage.failures.items())[:_LISTED_FAILURES]:
            text = f"{count:,} of {stage.calls:,} calls of {stage.name} {cause}."
            yield "Failed", "yellow", text


def _grid(plan: Plan) -> Iterator[RenderableType]:
    """A column for each batch size. The cells come row by row."""
    if len(plan.grid) < 2:
        return
    sizes = list(dict.fromkeys(cell.batch_size for cell in plan.grid))
    rows = [plan.grid[at : at + len(sizes)] for at in range(0, len(plan.grid), len(sizes))]
    if len(rows) == 1:
        listed = [(c.batch_size, _figure(c.samples), _figure(c.epochs), _cell(c)) for c in rows[0]]
        yield table([f"Batch on {cards(plan)}", "samples", "epochs", "slow end"], listed)
        return
    counted = len({cell.epochs for cell in plan.grid if cell.epochs}) > 1
    lines = [[_figure(row[0].samples), *(_cell(cell, counted) for cell in row)] for row in rows]
    yield table([f"Slow end on {cards(plan)}, samples", *(f"batch {n}" for n in sizes)], lines)


def _cell(cell: Cell, with_epochs: bool = False) -> Text:
    if cell.verdict != "fits" or cell.total_range_seconds is None:
        return plain(cell.verdict, COLOURS[cell.verdict])
    time = format_duration(cell.total_range_seconds[1])
    if not cell.fits:
        return plain(f"{time} over", "red")
    return plain(
        f"{_count(cell.epochs, 'epoch')}, {time}" if with_epochs else f"{time} fits", "green"
    )


def _parts(plans: list[Plan]) -> Iterator[RenderableType]:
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
    yield table(["Time", *(cards(plan) for plan in timed)], rows)


def _ranking(ranks: list[Rank]) -> Iterator[RenderableType]:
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
    yield table([work, "time", "rank", *("cost", "rank") * priced], rows)


def _settings(plan: Plan) -> Text:
    lines = [f"{name.upper()} = {value}" for name, value in plan.settings.items()]
    return plain("\n".join([f"\n# {cards(plan)}: {plan.command_line}", *lines]), "bold")


def _range(ends: tuple[float, float] | None) -> str:
    return " to ".join(map(format_duration, ends or ()))


def _count(number: int | None, noun: str) -> str:
    return f"{_figure(number)} {noun}{'s' * (number != 1)}"


def _figure(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _money(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.4f}"
