"""The answer of `calibrate`."""

import shlex
from dataclasses import dataclass, field

from trainprobe.commands.describe.common import size, warnings
from trainprobe.commands.describe.result import Result
from trainprobe.records.calibration import Rate
from trainprobe.render.blocks import Answer, Block, Note, Notes, Table
from trainprobe.units import format_duration


@dataclass(kw_only=True)
class CalibrateResult(Result):
    """Every figure is measured. Without `file`, `reason` says why nothing was written."""

    command: str = "calibrate"
    file: str | None = None
    reason: str = ""
    device: str = ""
    capacity_bytes: int | None = None
    context_bytes: int | None = None
    rates: list[Rate] = field(default_factory=list)
    memory_bytes_per_second: float | None = None
    launch_seconds: float | None = None  # for each operator, with Python and autograd
    largest_workspace_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 0 if self.file else 3

    def blocks(self) -> list[Block]:
        remarks = warnings(self.warnings)
        if self.file is None:
            return [Answer("Nothing was written.", "unsure", "", self.reason), Notes(remarks)]
        rows = [
            ("memory", size(self.capacity_bytes)),
            ("context", size(self.context_bytes)),
            *((f"{r.operator} in {r.precision}", f"{r.tflops:.3g} TFLOP/s") for r in self.rates),
            ("memory bandwidth", f"{(self.memory_bytes_per_second or 0) / 1e9:,.0f} GB/s"),
        ]
        if self.launch_seconds:
            rows.append(("launching an operator", format_duration(self.launch_seconds)))
        if self.largest_workspace_bytes is not None:
            rows.append(("largest convolution workspace", size(self.largest_workspace_bytes)))
        remarks.append(Note("Next", f"trainprobe fit --gpu {shlex.quote(self.file)} train.py"))
        headline = Answer("Wrote", "good", f" {self.file} for {self.device}")
        return [headline, Table(["Measured", ""], rows), Notes(remarks)]
