"""The answer of `calibrate`, for the terminal."""

import shlex

from rich.console import Group, RenderableType

from trainprobe.data.calibration import CalibrateResult
from trainprobe.reports.text import COLOURS, notes, plain, size, table
from trainprobe.units import format_duration


def show_calibration(result: CalibrateResult) -> RenderableType:
    remarks = [("Warning", "yellow", text) for text in result.warnings]
    if result.file is None:
        headline = plain(f"Nothing was written. {result.reason}", COLOURS["unknown"])
        return Group(headline, notes(remarks))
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
    remarks.append(("Next", "dim", f"trainprobe fit --gpu {shlex.quote(result.file)} train.py"))
    headline = plain(f"Wrote {result.file} for {result.device}", "bold")
    return Group(headline, table(["Measured", ""], rows), notes(remarks))
