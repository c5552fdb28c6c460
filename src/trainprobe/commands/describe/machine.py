"""Each of several cards in one process, and the host."""

from collections.abc import Iterator

from trainprobe.commands.describe.common import size
from trainprobe.records.results import Fit
from trainprobe.render.blocks import Block, Note, Table


def each_card(fit: Fit) -> Iterator[Block]:
    rows = [
        (
            f"cuda:{each.index}{' (shown)' * (each.index == fit.card)}",
            size(each.peak_allocated_bytes),
            size(each.peak_device_bytes),
        )
        for each in fit.cards
    ]
    yield Table(["Card", "allocated", "on the device"], rows)


def host(fit: Fit) -> Iterator[Note]:
    if fit.peak_host_bytes and fit.verdict != "unknown":
        files = f", and {size(fit.written_bytes)} of files" if fit.written_bytes else ""
        yield Note("Host", f"About {size(fit.peak_host_bytes)} of memory{files}.", is_detail=True)
