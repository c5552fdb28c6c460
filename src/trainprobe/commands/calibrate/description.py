"""The answer of `calibrate`."""

import shlex

from trainprobe.commands.describe.common import size, warnings
from trainprobe.records.calibration import CalibrateResult
from trainprobe.render.blocks import Answer, Block, Note, Notes, Table
from trainprobe.units import format_duration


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
