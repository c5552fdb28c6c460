"""The remedies of `fit`, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table

from trainprobe.data.results import Fit, FitResult
from trainprobe.reports.text import COLOURS, notes, plain, size


def show_remedies(result: FitResult) -> RenderableType:
    return Group(*(part for fit in result.results for part in _remedies(fit)))


def _remedies(fit: Fit) -> Iterator[RenderableType]:
    if fit.remedies:
        yield plain(f"\nWhat helps on {fit.gpu} (each one simulated)", "bold")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(no_wrap=True, justify="right")
        grid.add_column(overflow="fold")
        for remedy in fit.remedies:
            verdict = plain(remedy.verdict, COLOURS[remedy.verdict])
            grid.add_row(verdict, plain(size(remedy.peak_device_bytes)), plain(remedy.change))
        yield Padding(grid, (0, 0, 0, 2), expand=False)
    yield notes((f"On {fit.gpu}", "yellow", text) for text in fit.advice)
