"""The answer of `report --compare`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trainprobe.commands.describe import common
from trainprobe.commands.describe.result import Result
from trainprobe.commands.report.comparison import Difference
from trainprobe.records.wording import count
from trainprobe.render.blocks import Answer, Block, Notes, Table, Toned


@dataclass(kw_only=True)
class ReportResult(Result):
    command: str = "report"
    changes: list[Difference]
    warnings: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 0

    def blocks(self) -> Iterator[Block]:
        worse = sum(change.worse for change in self.changes)
        if not self.changes:
            yield Answer("SAME", "good", ": nothing changed by 1% or more.")
        else:
            text = f": {count(len(self.changes), 'difference')}, {worse} for the worse."
            yield Answer("CHANGED", "warn" if worse else "good", text)
        rows = [
            (c.subject, c.name, _figure(c, c.earlier), _figure(c, c.now), _by(c))
            for c in self.changes
        ]
        yield Table(["", "", "earlier", "now", "change"], rows, left=2)
        yield Notes(common.warnings(self.warnings))


def _figure(change: Difference, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if change.unit == "bytes":
        return common.size(round(value))
    return common.duration(value) if change.unit == "seconds" else f"{value:,.0f}"


def _by(change: Difference) -> Toned:
    earlier, now = change.earlier, change.now
    text = "worse" if change.worse else ""
    if isinstance(earlier, int | float) and isinstance(now, int | float) and earlier:
        text = f"{now / earlier - 1:+.0%}"
    return Toned(text, "bad" if change.worse else "good")
