"""The answer of `batch`, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from trainprobe.data.batch import Batch, BatchResult
from trainprobe.reports.fit import failure, remarks
from trainprobe.reports.ranks import batches, cards
from trainprobe.reports.text import COLOURS, files_note, notes, plain, size, table

_NOTE = 60  # characters of a trial's note; the deciding one is given in full


def show_batch(result: BatchResult) -> RenderableType:
    answers = result.results
    detailed = min(answers, key=lambda each: (each.verdict != "unknown", each.batch_size or 0))
    parts = [*_alone(detailed)] if len(answers) == 1 else [*_compared(answers)]
    parts += failure(detailed)
    if detailed.batch_size and detailed.traceback:
        parts.append(plain("\n" + detailed.traceback.rstrip()))
    parts.append(notes([*remarks([*answers], detailed), *files_note(result)]))
    return Group(*parts)


def _alone(answer: Batch) -> Iterator[RenderableType]:
    where = f" on {cards(answer)} ({answer.basis})"
    if answer.batch_size is None:
        word, colour = ("UNKNOWN", "magenta") if answer.verdict == "unknown" else ("NONE", "red")
        yield Text.assemble(plain(word, f"bold {colour}"), plain(where))
    else:
        peak = f": {size(answer.peak_device_bytes)} of {size(answer.capacity_bytes)}"
        yield Text.assemble(plain(f"{answer.batch_size} FITS", "bold green"), plain(where + peak))
    yield plain(answer.limit)
    if text := batches(answer):
        yield plain(text)
    if text := _accumulation(answer):
        yield plain(text)
    yield _trials([answer])
    if answer.command_line:
        yield plain(f"\n{answer.command_line}", "bold")


def _compared(answers: list[Batch]) -> Iterator[RenderableType]:
    split = any(each.accumulation_steps for each in answers)
    rows = [
        (
            f"{cards(each)} ({each.basis})",
            each.limited_by,
            plain(each.batch_size or "none", "bold green" if each.batch_size else "bold red"),
            *[each.accumulation_steps or "-"] * split,
            size(each.peak_device_bytes),
            size(each.capacity_bytes),
        )
        for each in answers
    ]
    yield table(["GPU", "limited by", "size", *["accumulate"] * split, "peak", "of"], rows, left=2)
    yield _trials(answers)
    yield notes((cards(each), "bold", _outcome(each)) for each in answers)


def _outcome(answer: Batch) -> str:
    reason = "" if answer.batch_size and answer.limited_by == "memory" else answer.limit
    return "\n".join(filter(None, [batches(answer), answer.command_line, reason]))


def _trials(answers: list[Batch]) -> RenderableType:
    rows = [
        (
            cards(each),
            plain(trial.verdict, COLOURS[trial.verdict]),
            trial.size,
            size(trial.peak_device_bytes),
            *[_short(trial.note)] * bool(trial.note),
        )
        for each in answers
        for trial in each.trials
    ]
    return table(["Trials", "verdict", "size", "peak", ""], rows, left=2)


def _short(note: str) -> Text:
    text = plain(" ".join(note.split()), "dim")
    text.truncate(_NOTE, overflow="ellipsis")
    text.justify = "left"
    return text


def _accumulation(answer: Batch) -> str:
    steps, count = answer.accumulation_steps, answer.updates_per_epoch
    if steps is None:
        return ""
    text = f"Micro-batch {answer.batch_size} x {steps} accumulation step{'s' * (steps > 1)}"
    text += " on each rank." if answer.world_size else "."
    if count:
        text += f" An epoch then has {count:,} updates; set the learning-rate schedule by that."
    return text
