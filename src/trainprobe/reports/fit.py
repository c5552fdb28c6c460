"""The answer of `fit`, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from trainprobe.data.results import Fit, FitResult, InputPipeline
from trainprobe.reports.ranks import cards, each_rank, scaling
from trainprobe.reports.text import COLOURS, files_note, notes, plain, size, table
from trainprobe.units import format_duration

_BAR = 24
_OUTPUT_LINES = 20


def show_fit(result: FitResult) -> RenderableType:
    fits = result.results
    parts: list[RenderableType] = [headline(fit) for fit in fits]
    detailed = _most_telling(fits)
    parts += scaling(fits, result.fewest_cards)
    if len(fits) > 1 and detailed.breakdown_bytes:
        parts.append(plain(f"\nOn {cards(detailed)}:", "bold"))
    parts += [*each_rank(detailed), *_memory(detailed), *speed(fits, detailed), *failure(detailed)]
    parts.append(notes([*remarks(fits, detailed), *files_note(result)]))
    return Group(*parts)


def headline(fit: Fit) -> Text:
    line = plain(fit.verdict.upper(), f"bold {COLOURS[fit.verdict]}")
    text = f" on {cards(fit)} ({fit.basis})"
    if fit.verdict in ("fits", "tight"):
        text += f": {size(fit.peak_device_bytes)} of {size(fit.capacity_bytes)}"
        if (fit.headroom_bytes or 0) >= 0:
            text += f", {size(fit.headroom_bytes)} to spare"
    elif fit.needed_bytes:
        text += f": it would take {size(fit.needed_bytes)}, and there is {size(fit.capacity_bytes)}"
    if fit.verdict == "tight":
        text += "\nThat is within the prediction's own error, so it may not fit."
    return Text.assemble(line, plain(text), plain(f"\n{fit.reason}" if fit.reason else ""))


def failure(fit: Fit) -> Iterator[RenderableType]:
    """The program's last words, when they explain why there is no verdict."""
    if fit.verdict != "unknown":
        return
    if lines := fit.output.replace("\r", "\n").strip().splitlines()[-_OUTPUT_LINES:]:
        yield plain("\nIts last output:", "bold")
        yield plain("\n".join(lines), "dim")
    if fit.traceback:
        yield plain("\n" + fit.traceback.rstrip())


def speed(fits: list[Fit], detailed: Fit) -> Iterator[RenderableType]:
    """The step on each GPU, and what takes the time on one of them."""
    if rows := [_step(fit, fit.step_seconds) for fit in fits if fit.step_seconds]:
        yield table(["Step", "time", "range", "samples/s", "bound by"], rows)
    if loaders := [_loader(fit, fit.input) for fit in fits if fit.input]:
        yield table(
            ["Data loader", "batch", "workers", "cores", "samples/s", "pace set by"], loaders
        )
    if slowest := detailed.slowest_operators[:3]:
        shares = [(share.name, format_duration(share.seconds)) for share in slowest]
        yield table([f"Slowest on {cards(detailed)}", ""], shares)


def _loader(fit: Fit, found: InputPipeline) -> tuple[object, ...]:
    rate = found.samples_per_second
    return (
        f"{cards(fit)} ({found.basis})",
        format_duration(found.batch_seconds),
        found.workers,
        found.cpus,
        f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}",
        "the loader" if found.sets_pace else "the step",
    )


def _step(fit: Fit, seconds: float) -> tuple[str, ...]:
    rate = fit.samples_per_second
    return (
        f"{cards(fit)} ({fit.basis})",
        format_duration(seconds),
        " to ".join(map(format_duration, fit.step_range_seconds or ())) or "-",
        "-" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}",
        fit.step_bound or "-",
    )


def remarks(fits: list[Fit], detailed: Fit) -> Iterator[tuple[str, str, str]]:
    for text in dict.fromkeys(text for fit in fits for text in fit.warnings):
        yield "Warning", "yellow", text
    if detailed.covers:
        missing = (
            f" Not reached: {', '.join(detailed.not_reached)}." if detailed.not_reached else ""
        )
        yield "Covers", "dim", detailed.covers + missing
    for text in dict.fromkeys(text for fit in fits for text in fit.assumptions):
        yield "Assumes", "dim", text


def _most_telling(fits: list[Fit]) -> Fit:
    order = ("unknown", "oom", "tight", "fits")
    return min(fits, key=lambda fit: order.index(fit.verdict))


def _memory(fit: Fit) -> Iterator[RenderableType]:
    total = fit.peak_device_bytes
    if not total:
        return
    phases = [(p.name, size(p.after_bytes), size(p.peak_bytes)) for p in fit.phases]
    yield table(["Phase", "allocated after", "peak"], phases)
    parts: list[tuple[object, ...]] = [
        (name.replace("_", " "), size(value), plain(_bar(value / total), "cyan"))
        for name, value in fit.breakdown_bytes.items()
        if value or name != "other"
    ]
    low, high = fit.peak_device_range_bytes or (total, total)
    spread = f"{size(low)} to {size(high)}".ljust(_BAR) if high > low else ""
    parts.append((plain("on the device", "bold"), plain(size(total), "bold"), spread))
    yield table([f"Peak, in {fit.peak_phase}", "", ""], parts)
    shares = [*fit.largest_modules[:3], *fit.largest_lines[:3]]
    if shares:
        yield table(["Largest at the peak", ""], [(s.name, size(s.bytes)) for s in shares])


def _bar(share: float) -> str:
    return ("#" * round(share * _BAR)).ljust(_BAR)
