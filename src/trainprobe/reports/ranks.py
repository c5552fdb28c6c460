"""Several ranks in the terminal: each rank's figures, and how the run scales."""

from collections.abc import Iterator

from rich.console import RenderableType

from trainprobe.data.plan import Rank
from trainprobe.data.results import Fit
from trainprobe.reports.text import COLOURS, plain, size, table
from trainprobe.units import format_duration


def cards(fit: Fit | Rank) -> str:
    """What a verdict is for, as in "8 x h100"."""
    return f"{fit.world_size} x {fit.gpu}" if fit.world_size else fit.gpu


def batches(fit: Fit) -> str:
    if (fit.world_size or 1) == 1 or not fit.global_batch_size:
        return ""
    return f"Batch {fit.batch_size:,} on each rank, {fit.global_batch_size:,} in all."


def each_rank(fit: Fit) -> Iterator[RenderableType]:
    if text := batches(fit):
        yield plain(text)
    if len(fit.ranks) > 1:
        rows = [
            (
                f"{rank.rank}{' (shown)' * (rank.rank == fit.rank)}",
                plain(rank.verdict, COLOURS[rank.verdict]),
                size(rank.peak_allocated_bytes),
                size(rank.peak_device_bytes),
                _time(rank.step_seconds),
            )
            for rank in fit.ranks
        ]
        yield table(["Rank", "verdict", "allocated", "on the device", "step"], rows, left=2)


def scaling(fits: list[Fit], fewest: dict[str, int | None]) -> Iterator[RenderableType]:
    if not fewest:
        return
    rows = [
        (
            cards(fit),
            plain(fit.verdict, COLOURS[fit.verdict]),
            size(fit.peak_device_bytes),
            fit.global_batch_size or "-",
            _time(fit.step_seconds),
            f"{fit.samples_per_second:,.1f}" if fit.samples_per_second else "-",
        )
        for fit in fits
    ]
    yield table(["Cards", "verdict", "each", "global batch", "step", "samples/s"], rows, left=2)
    found = [f"{count} x {gpu}" for gpu, count in fewest.items() if count]
    text = (
        f"Fewest cards that fit: {', '.join(found)}." if found else "None of these was seen to fit."
    )
    yield plain(f"\n{text}", "bold")


def _time(seconds: float | None) -> str:
    return format_duration(seconds) if seconds else "-"
