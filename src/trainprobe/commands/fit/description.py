"""The answer of `fit`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from trainprobe.commands.describe import common, machine
from trainprobe.commands.describe.common import TONES, digits, duration, duration_range, size, toned
from trainprobe.commands.describe.ranks import cards, each_rank, scaling
from trainprobe.commands.describe.result import Result
from trainprobe.records.results import Fit, Generation, InputPipeline, Share
from trainprobe.render.blocks import (
    Answer,
    Bar,
    Bars,
    Block,
    Heading,
    MemoryOverTime,
    Note,
    Notes,
    Table,
)

_LISTED = 3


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
        return [*map(headline, self.results), *describe_fit(self), *describe_remedies(self)]


def describe_fit(result: FitResult) -> Iterator[Block]:
    """What comes between the verdicts and the remedies, which take longer."""
    fits = result.results
    # A run without a verdict has the most to explain.
    detailed = max(fits, key=lambda fit: (fit.verdict == "unknown", fit.severity))
    yield from scaling(fits, result.fewest_cards)
    if len(fits) > 1 and detailed.breakdown_bytes:
        yield _side_by_side(fits if not result.fewest_cards else [])
        yield Heading(f"On {cards(detailed)}")
    yield from each_rank(detailed)
    yield from machine.each_card(detailed)
    yield from over_time(detailed)
    yield from _memory(detailed)
    yield from speed(fits, detailed)
    yield from failure(detailed)
    yield Notes([*remarks(fits, detailed), *common.files(result)])


def describe_remedies(result: FitResult) -> Iterator[Block]:
    for fit in result.results:
        if fit.remedies:
            yield Heading(f"What helps on {cards(fit)} (each one simulated)")
            rows = [(toned(r.verdict), size(r.peak_device_bytes), r.change) for r in fit.remedies]
            best = _LISTED if len(result.results) > 1 else _LISTED + 1
            yield Table(["verdict", "peak", "change"], rows[:best], words=[2])
            yield Table(["verdict", "peak", "also"], rows[best:], words=[2], is_detail=True)
        yield Notes([Note(f"On {cards(fit)}", text, "warn") for text in fit.advice])


def headline(fit: Fit) -> Answer:
    text, detail = f" on {cards(fit)} ({fit.basis})", fit.reason
    if fit.verdict in ("fits", "tight"):
        text += f": {size(fit.peak_device_bytes)} of {size(fit.capacity_bytes)}"
        if (fit.headroom_bytes or 0) >= 0:
            text += f", {size(fit.headroom_bytes)} to spare"
    elif fit.needed_bytes:
        text += f": it would take {size(fit.needed_bytes)}, and there is {size(fit.capacity_bytes)}"
    if fit.verdict == "tight":
        detail = f"That is within the prediction's own error, so it may not fit. {detail}".strip()
    if fit.verdict == "unknown" and fit.peak_device_bytes:
        text += f": {size(fit.peak_device_bytes)} of {size(fit.capacity_bytes)} so far"
    return marked(Answer(fit.verdict.upper(), TONES[fit.verdict], text, detail), fit)


def marked(answer: Answer, fit: Fit) -> Answer:
    """An answer that is not complete says so in its first line."""
    if not fit.incomplete_reasons:
        return answer
    text = f"{answer.text}. INCOMPLETE: {'; '.join(fit.incomplete_reasons)}."
    tone = "warn" if answer.tone == "good" else answer.tone
    return replace(answer, text=text, tone=tone)


def over_time(fit: Fit) -> Iterator[Block]:
    if fit.timeline is not None:
        yield MemoryOverTime(f"Memory over the run ({fit.basis})", fit.timeline, fit.capacity_bytes)


def failure(fit: Fit) -> Iterator[Block]:
    """The program's last words, when they explain why there is no verdict."""
    if fit.verdict == "unknown":
        yield from common.last_words(fit.output, fit.traceback)


def speed(fits: Sequence[Fit], detailed: Fit) -> Iterator[Block]:
    """The step on each GPU, and what takes the time on one of them."""
    steps = [_step(fit) for fit in fits if fit.step_seconds]
    yield Table(["Step", "time", "range", "samples/s", "bound by"], steps, is_detail=len(fits) > 1)
    generations = [_generation(fit, fit.generation) for fit in fits if fit.generation]
    yield Table(["Generation", "sequences", "new tokens", "prefill", "tokens/s"], generations)
    loaders = [_loader(fit, fit.input) for fit in fits if fit.input]
    headers = ["Data loader", "batch", "workers", "cores", "samples/s", "pace set by"]
    yield Table(headers, loaders, is_detail=True)  # a slow one gets a warning
    slowest = detailed.slowest_operators[:_LISTED]
    bars = [Bar(share.name, share.seconds, duration(share.seconds)) for share in slowest]
    yield Bars(f"Slowest on {cards(detailed)}", bars, is_detail=True)


def remarks(fits: Sequence[Fit], detailed: Fit) -> Iterator[Note]:
    yield from common.warnings(text for fit in fits for text in fit.warnings)
    yield from machine.host(detailed)
    if detailed.covers:
        missing = ", ".join(detailed.not_reached)
        text = detailed.covers + (missing and f" Not reached: {missing}.")
        yield Note("Covers", text, is_detail=not (missing or _is_short(detailed)))
    yield from common.assumptions(text for fit in fits for text in fit.assumptions)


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
    return Table(["GPU", "verdict", "peak", "of", "step", "samples/s"], rows, left=2)


def _step(fit: Fit) -> tuple[str, ...]:
    return (
        f"{cards(fit)} ({fit.basis})",
        duration(fit.step_seconds),
        duration_range(fit.step_range_seconds),
        digits(fit.samples_per_second),
        fit.step_bound or "-",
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


def _memory(fit: Fit) -> Iterator[Block]:
    total = fit.peak_device_bytes
    if not total:
        return
    phases = [(p.name, size(p.after_bytes), size(p.peak_bytes)) for p in fit.phases]
    yield Table(["Phase", "allocated after", "peak"], phases, is_detail=True)
    parts = [
        Bar(name.replace("_", " "), value, size(value), name)
        for name, value in fit.breakdown_bytes.items()
        if value or name != "other"
    ]
    low, high = fit.peak_device_range_bytes or (total, total)
    spread = f"{size(low)} to {size(high)}" if high > low else ""
    yield Bars(f"Peak, in {fit.peak_phase}", parts, ("on the device", size(total), spread))
    yield _largest("Largest modules", fit.largest_modules)
    lines = _largest("Largest lines", fit.largest_lines)
    yield replace(lines, is_detail=fit.verdict == "fits")


def _largest(title: str, shares: list[Share]) -> Bars:
    bars = [Bar(share.name, share.bytes, size(share.bytes)) for share in shares[:_LISTED]]
    return Bars(title, bars, is_detail=True)
