"""The answer of `batch`."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.commands.describe import common
from trainprobe.commands.describe.common import TONES, digits, size, toned
from trainprobe.commands.describe.ranks import batches, cards
from trainprobe.commands.describe.result import Result
from trainprobe.commands.fit.description import (
    failure,
    marked,
    over_time,
    peak,
    reasons,
    remarks,
    speed,
)
from trainprobe.records.batch import Batch
from trainprobe.records.wording import count
from trainprobe.render.blocks import (
    Answer,
    Block,
    Code,
    Curve,
    Note,
    Notes,
    Point,
    Table,
    Toned,
    as_details,
)

_NOTE = 60  # characters of a trial's note; the deciding one is given in full


@dataclass(kw_only=True)
class BatchResult(Result):
    command: str = "batch"
    results: list[Batch]

    @property
    def batch_size(self) -> int | None:
        """The size for the one GPU, or the smallest for several. None if any has none."""
        return min(each.batch_size or 0 for each in self.results) or None

    @property
    def exit_status(self) -> int:
        missing = {each.verdict for each in self.results if each.batch_size is None}
        return self.strictly(1 if missing - {"unknown"} else 3 if missing else 0, self.results)

    def blocks(self) -> Iterator[Block]:
        answers = self.results
        detailed = min(answers, key=lambda each: (each.verdict != "unknown", each.batch_size or 0))
        yield from _alone(detailed) if len(answers) == 1 else _compared(answers)
        for each in answers:
            yield from _curves(each)
        yield from as_details(over_time(detailed))
        yield from failure(detailed)
        if detailed.batch_size and detailed.traceback:
            yield Code(detailed.traceback)
        yield Notes([*remarks(answers, detailed), *common.files(self)])


def preview(answer: Batch) -> str:
    size = "cannot tell" if answer.verdict == "unknown" else answer.batch_size or "none fits"
    return f"Largest size on {cards(answer)}: {size}"


def _alone(answer: Batch) -> Iterator[Block]:
    where = f" on {cards(answer)} ({answer.basis})"
    detail = " ".join(filter(None, [answer.limit, batches(answer), _accumulation(answer)]))
    if answer.batch_size is not None:
        taken = f": {size(answer.peak_device_bytes)} of {size(answer.capacity_bytes)}"
        yield marked(Answer(f"{answer.batch_size} FITS", "good", where + taken, detail), answer)
    elif answer.verdict == "unknown":
        yield Answer("UNKNOWN", "unsure", where, detail)
    else:
        yield marked(Answer("NONE", "bad", where, detail), answer)
    yield _trials([answer])
    if answer.command_line:
        yield Code(answer.command_line)
    yield from peak(answer)
    yield from speed([answer], answer)


def _compared(answers: list[Batch]) -> Iterator[Block]:
    for each in answers:
        if each.incomplete_reasons:
            answer = Answer(str(each.batch_size or "NONE"), "warn", f" on {cards(each)}")
            yield marked(answer, each, with_reasons=False)
    split = any(each.accumulation_steps for each in answers)
    rows = [
        (
            f"{cards(each)} ({each.basis})",
            each.limited_by,
            Toned(str(each.batch_size or "none"), "good" if each.batch_size else "bad"),
            *[each.accumulation_steps or "-"] * split,
            size(each.peak_device_bytes),
            size(each.capacity_bytes),
        )
        for each in answers
    ]
    yield Table(
        ["GPU", "limited by", "size", *["accumulate"] * split, "peak", "capacity"], rows, left=2
    )
    yield _trials(answers)
    yield Notes([Note(f"On {cards(each)}:", _outcome(each), "strong") for each in answers])
    yield reasons(answers, answers[0], lambda _: "")


def _outcome(answer: Batch) -> str:
    reason = "" if answer.batch_size and answer.limited_by == "memory" else answer.limit
    return "\n".join(filter(None, [batches(answer), answer.command_line, reason]))


def _trials(answers: list[Batch]) -> Table:
    rows = [
        (
            cards(each),
            toned(trial.verdict),
            trial.size,
            size(trial.peak_device_bytes),
            Toned(textwrap.shorten(trial.note, _NOTE, placeholder="..."), "quiet"),
        )
        for each in answers
        for trial in each.trials
    ]
    return Table(["Trials", "verdict", "size", "peak", ""], rows, left=2, words=[4], is_detail=True)


def _curves(answer: Batch) -> Iterator[Block]:
    memory, rates = [], []
    for trial in answer.trials:
        label, tone = f"{trial.size}, {trial.verdict}: ", TONES[trial.verdict]
        if taken := trial.peak_device_bytes:
            memory.append(Point(trial.size, taken, label + size(taken), tone))
        if rate := trial.samples_per_second:
            rates.append(Point(trial.size, rate, label + digits(rate), tone))
    where = f"against batch size on {cards(answer)}"
    yield Curve(f"Memory {where}", memory, "bytes", answer.capacity_bytes)
    yield Curve(f"Samples a second {where}", rates, "count", is_detail=True)


def _accumulation(answer: Batch) -> str:
    steps, updates = answer.accumulation_steps, answer.updates_per_epoch
    if steps is None:
        return ""
    text = f"Micro-batch {answer.batch_size} x {count(steps, 'accumulation step')}"
    text += " on each rank." if answer.world_size else "."
    if updates:
        text += f" An epoch then has {updates:,} updates; set the learning-rate schedule by that."
    return text
