"""The answer of `calibrate`."""

import shlex
from collections.abc import Iterable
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

    def blocks(self) -> Iterable[Block]:
        return describe_calibration(self)


def describe_calibration(result: CalibrateResult) -> list[Block]:
    remarks = warnings(result.warnings)
    if result.file is None:
        return [Answer("Nothing was written.", "unsure", "", result.reason), Notes(remarks)]
    rows = [
        ("memory", size(result.capacity_bytes)),
        ("context", size(result.context_bytes)),
        *((f"{r.operator} in {r.precision}", f"{r.tflops:.3g} TFLOP/s") for r in result.rates),
        ("memory bandwidth", f"{(result.memory_bytes_per_second or 0) / 1e9:,.0f} GB/s"),
    ]
    if result.launch_seconds:
        rows.append(("launching an operator", format_duration(result.launch_seconds)))
    if result.largest_workspace_bytes is not None:
        rows.append(("largest convolution workspace", size(result.largest_workspace_bytes)))
    remarks.append(Note("Next", f"trainprobe fit --gpu {shlex.quote(result.file)} train.py"))
    headline = Answer("Wrote", "good", f" {result.file} for {result.device}")
    return [headline, Table(["Measured", ""], rows), Notes(remarks)]
