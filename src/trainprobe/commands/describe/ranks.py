"""Several ranks: each rank's figures, and how the run scales."""

from collections.abc import Iterator

from trainprobe.commands.describe.common import digits, duration, size, toned
from trainprobe.records.plan import Rank
from trainprobe.records.results import Fit
from trainprobe.records.wording import gpu_label
from trainprobe.render.blocks import Block, Paragraph, Table


def cards(fit: Fit | Rank) -> str:
    """What a verdict is for, as in "8 x h100"."""
    return gpu_label(fit.gpu, fit.world_size)


def batches(fit: Fit) -> str:
    if (fit.world_size or 1) == 1 or not fit.global_batch_size:
        return ""
    return f"Batch {fit.batch_size:,} on each rank, {fit.global_batch_size:,} in all."


def each_rank(fit: Fit) -> Iterator[Block]:
    if text := batches(fit):
        yield Paragraph(text)
    if len(fit.ranks) > 1:
        rows = [
            (
                f"{rank.rank}{' (shown)' * (rank.rank == fit.rank)}",
                toned(rank.verdict),
                size(rank.peak_allocated_bytes),
                size(rank.peak_device_bytes),
                duration(rank.step_seconds),
            )
            for rank in fit.ranks
        ]
        yield Table(["Rank", "verdict", "allocated", "on the device", "step"], rows, left=2)


def scaling(fits: list[Fit], fewest: dict[str, int | None]) -> Iterator[Block]:
    rows = [
        (
            cards(fit),
            toned(fit.verdict),
            size(fit.peak_device_bytes),
            fit.global_batch_size or "-",
            duration(fit.step_seconds),
            digits(fit.samples_per_second),
        )
        for fit in fits
    ]
    yield Table(["Cards", "verdict", "each", "global batch", "step", "samples/s"], rows, left=2)
    found = ", ".join(gpu_label(gpu, count) for gpu, count in fewest.items() if count)
    text = f"Fewest cards that fit: {found}." if found else "None of these was seen to fit."
    yield Paragraph(text)
