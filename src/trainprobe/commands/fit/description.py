"""The answer of `fit`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from trainprobe.commands.describe import common, machine
from trainprobe.commands.describe.common import TONES, digits, duration, duration_range, size, toned
from trainprobe.commands.describe.ranks import cards, each_rank, scaling
from trainprobe.commands.describe.result import Result
from trainprobe.records.results import Fit, Generation, InputPipeline, Share
from trainprobe.records.wording import listed
from trainprobe.render.blocks import (
    Answer,
    Bar,
    Bars,
    Block,
    MemoryOverTime,
    Note,
    Notes,
    Table,
)

_LISTED = 3
_BOUNDS = {"compute": "compute", "memory": "memory traffic", "launch": "launching"}

Judged = TypeVar("Judged", bound=Fit)


@dataclass(kw_only=True)
class FitResult(Result):
    command: str = "fit"
    results: list[Fit]
    fewest_cards: dict[str, int | None] = field(default_factory=dict)  # by GPU, for --nproc N,N

    @property
    def exit_status(self) -> int:
        worst = max(self.results, key=lambda fit: fit.severity)
        return self.strictly({"oom": 1, "unknown": 3}.get(worst.verdict, 0), self.results)

    def blocks(self) -> Iterable[Block]:
        verdicts = [headline(fit, is_alone=len(self.results) == 1) for fit in self.results]
        return [*verdicts, *describe_fit(self), *describe_remedies(self)]


def describe_fit(result: FitResult) -> Iterator[Block]:
    """What comes between the verdicts and the remedies, which take longer."""
    fits, detailed = result.results, _most_telling(result.results)
    if result.fewest_cards:
        yield from scaling(fits, result.fewest_cards)
    elif len(fits) > 1 and any(fit.breakdown_bytes for fit in fits):
        yield _side_by_side(fits)
    if len(fits) > 1:
        yield reasons(fits, detailed, _explanation)
    yield from each_rank(detailed)
    yield from machine.each_card(detailed)
    yield from over_time(detailed)
    yield from peak(detailed, is_alone=len(fits) == 1)
    yield from speed(fits, detailed)
    yield from failure(detailed)


def describe_remedies(result: FitResult) -> Iterator[Block]:
    """The end of the report: what to do, and then the notes."""
    fits = result.results
    helped = [fit for fit in fits if fit.remedies]
    best = max(_LISTED + 1 - len(helped), 1)  # for each card, so that the table stays short
    where = f" on {cards(helped[0])}" if len(helped) == 1 else ""
    for title, part in ((f"What helps{where}", slice(best)), ("Also helps", slice(best, None))):
        rows = [
            (
                *[cards(fit)] * (not where),
                toned(each.verdict),
                size(each.peak_device_bytes),
                each.change,
            )
            for fit in helped
            for each in fit.remedies[part]
        ]
        headers = [*["GPU"] * (not where), "verdict", "peak", f"{title} (each one simulated)"]
        last = len(headers) - 1
        yield Table(headers, rows, left=last - 1, words=[last], is_detail=bool(part.start))
    advice = dict.fromkeys(text for fit in fits for text in fit.advice)
    notes = [Note("Advice", _for_whom(text, fits), "warn") for text in advice]
    yield Notes([*notes, *remarks(fits, _most_telling(fits)), *common.files(result)])


def _most_telling(fits: Sequence[Fit]) -> Fit:
    """A run without a verdict has the most to explain."""
    return max(fits, key=lambda fit: (fit.verdict == "unknown", fit.severity))


def _for_whom(advice: str, fits: Sequence[Fit]) -> str:
    names = [cards(fit) for fit in fits if advice in fit.advice]
    return advice if len(fits) == 1 else f"On {listed(names)}: {advice}"


def headline(fit: Fit, is_alone: bool = True) -> Answer:
    """Among several it is one line, and `reasons` gives the rest."""
    text = f" on {cards(fit)} ({fit.basis})"
    if fit.verdict in ("fits", "tight"):
        text += f": {size(fit.peak_device_bytes)} of {size(fit.capacity_bytes)}"
        if (fit.headroom_bytes or 0) >= 0:
            text += f", {size(fit.headroom_bytes)} to spare"
    elif fit.needed_bytes:
        text += f": it would take {size(fit.needed_bytes)}, and there is {size(fit.capacity_bytes)}"
    if fit.verdict == "unknown" and fit.peak_device_bytes:
        text += f": {size(fit.peak_device_bytes)} of {size(fit.capacity_bytes)} so far"
    answer = Answer(fit.verdict.upper(), TONES[fit.verdict], text, _explanation(fit) * is_alone)
    return marked(answer, fit, is_alone)


def _explanation(fit: Fit) -> str:
    doubt = "That is within the prediction's own error, so it may not fit. "
    return (doubt * (fit.verdict == "tight") + fit.reason).strip()


def reasons(fits: Sequence[Judged], detailed: Fit, explain: Callable[[Judged], str]) -> Notes:
    """What the one-line verdicts leave out. By default, only the first of each kind is shown."""
    notes, seen = [], set()
    for fit in sorted(fits, key=lambda fit: fit is not detailed):
        gaps = f"INCOMPLETE: {'; '.join(fit.incomplete_reasons)}." * bool(fit.incomplete_reasons)
        cause = fit.reason if fit.verdict == "unknown" else fit.verdict
        for kind, text in ((cause, explain(fit)), ("incomplete", gaps)):
            if text:
                notes.append(Note(f"On {cards(fit)}:", text, "strong", is_detail=kind in seen))
                seen.add(kind)
    return Notes(notes)


def marked(answer: Answer, fit: Fit, with_reasons: bool = True) -> Answer:
    """An answer that is not complete says so in its first line."""
    if not fit.incomplete_reasons:
        return answer
    why = f": {'; '.join(fit.incomplete_reasons)}" * with_reasons
    text = f"{answer.text}. INCOMPLETE{why}."
    tone = "warn" if answer.tone == "good" else answer.tone
    return replace(answer, text=text, tone=tone)


def over_time(fit: Fit) -> Iterator[Block]:
    if fit.timeline is not None:
        yield MemoryOverTime(
            f"Memory over the run on {cards(fit)} ({fit.basis})", fit.timeline, fit.capacity_bytes
        )


def failure(fit: Fit) -> Iterator[Block]:
    """The program's last words, when they explain why there is no verdict."""
    if fit.verdict == "unknown":
        yield from common.last_words(fit.output, fit.traceback)


def speed(fits: Sequence[Fit], detailed: Fit) -> Iterator[Block]:
    """The step on each GPU, and what takes the time on one of them."""
    steps = [_step(fit) for fit in fits if fit.step_seconds]
    headers = ["Step", "time", "range", "samples/s", "limited by"]
    yield Table(headers, steps, words=[4], is_detail=len(fits) > 1)
    generations = [_generation(fit, fit.generation) for fit in fits if fit.generation]
    yield Table(["Generation", "sequences", "new tokens", "prefill", "tokens/s"], generations)
    loaders = [_loader(fit, fit.input) for fit in fits if fit.input]
    headers = ["Data loader", "batch", "workers", "cores", "samples/s", "pace set by"]
    yield Table(headers, loaders, is_detail=True)  # a slow one gets a warning
    slowest = detailed.slowest_operators[:_LISTED]
    bars = [Bar(share.name, share.seconds, duration(share.seconds)) for share in slowest]
    yield Bars(f"Slowest on {cards(detailed)}", bars, is_detail=True)


def remarks(fits: Sequence[Fit], detailed: Fit) -> Iterator[Note]:
    said = {_opening(text) for text in detailed.warnings}
    for note in common.warnings(text for fit in fits for text in fit.warnings):
        is_repeat = note.text not in detailed.warnings and _opening(note.text) in said
        yield replace(note, is_detail=is_repeat)
    if detailed.not_reached:
        yield Note("Unseen", f"trainprobe saw no {' or '.join(detailed.not_reached)}.")
    yield from machine.host(detailed)
    if detailed.covers:
        yield Note("Covers", detailed.covers, is_detail=not _is_short(detailed))
    yield from common.assumptions(text for fit in fits for text in fit.assumptions)


def _opening(warning: str) -> tuple[str, ...]:
    """Each card gets the same warning with its own figures."""
    return tuple(warning.split()[:5])


def _is_short(fit: Fit) -> bool:
    """What such a run covers may not be what the user thinks."""
    return (fit.updates or 0) < 3


def _side_by_side(fits: Sequence[Fit]) -> Table:
    rows = [
        (
            cards(fit),
            toned(fit.verdict),
            size(fit.peak_device_bytes),
            size(fit.capacity_bytes),
            duration(fit.step_seconds),
            digits(fit.samples_per_second),
        )
        for fit in fits
    ]
    return Table(["GPU", "verdict", "peak", "capacity", "step", "samples/s"], rows, left=2)


def _step(fit: Fit) -> tuple[str, ...]:
    return (
        f"{cards(fit)} ({fit.basis})",
        duration(fit.step_seconds),
        duration_range(fit.step_range_seconds),
        digits(fit.samples_per_second),
        _BOUNDS.get(fit.step_bound or "", "-"),
    )


def _generation(fit: Fit, found: Generation) -> tuple[object, ...]:
    return (
        f"{cards(fit)} ({fit.basis})",
        found.sequences,
        found.new_tokens,
        duration(found.prefill_seconds),
        digits(found.tokens_per_second),
    )


def _loader(fit: Fit, found: InputPipeline) -> tuple[object, ...]:
    return (
        f"{cards(fit)} ({found.basis})",
        duration(found.batch_seconds),
        found.workers,
        found.cpus,
        digits(found.samples_per_second),
        "the loader" if found.sets_pace else "the step",
    )


def peak(fit: Fit, is_alone: bool = True) -> Iterator[Block]:
    """What the peak is made of."""
    total = fit.peak_device_bytes
    if not total:
        return
    where = "" if is_alone else f" on {cards(fit)}"
    phases = [(p.name, size(p.after_bytes), size(p.peak_bytes)) for p in fit.phases]
    yield Table([f"Phase{where}", "allocated after", "peak"], phases, is_detail=True)
    parts = [
        Bar(name.replace("_", " "), value, size(value), name)
        for name, value in fit.breakdown_bytes.items()
        if value or name != "other"
    ]
    low, high = fit.peak_device_range_bytes or (total, total)
    spread = f"range: {size(low)} to {size(high)}" if high > low else ""
    yield Bars(f"Peak{where} ({fit.peak_phase})", parts, ("on the device", size(total), spread))
    yield _largest(f"Largest modules{where}", fit.largest_modules)
    lines = _largest("Largest lines", fit.largest_lines)
    yield replace(lines, is_detail=fit.verdict == "fits")


def _largest(title: str, shares: list[Share]) -> Bars:
    notable = [share for share in shares[:_LISTED] if share.bytes >= shares[0].bytes / 100]
    bars = [Bar(share.name, share.bytes, size(share.bytes)) for share in notable]
    return Bars(title, bars, is_detail=True)
