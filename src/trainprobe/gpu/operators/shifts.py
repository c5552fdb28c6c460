"""Operators that move elements along a dimension."""

from trainprobe.gpu.operators.layouts import nbytes
from trainprobe.gpu.operators.registry import register
from trainprobe.gpu.operators.scratch import Scratch, copies_of
from trainprobe.records.activity import Operator


def _roll_scratch(call: Operator) -> Scratch:
    """CUDA rolls a contiguous tensor, one dimension at a time, and holds each partial result."""
    partial = (nbytes(call.arguments["self"]),) * (len(call.arguments["shifts"]) - 1)
    return Scratch(copies=copies_of(call, "self") + partial)


register("aten::roll", scratch=_roll_scratch)
