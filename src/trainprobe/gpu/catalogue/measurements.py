"""The `timings` and `workspaces` of a GPU's file: reading, writing and looking up."""

import json
import math
from collections.abc import Mapping
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.records.gpu import Gpu, OperatorTime, Workspace

_RANKS = {"matmul": 3, "convolution": 4, "attention": 3, "add": 1, "upload": 1, "launch": 1}
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
_LARGEST = 1 << 40


def read_timings(rows: object) -> tuple[OperatorTime, ...]:
    found = tuple(OperatorTime(*values) for values in _rows(rows, OperatorTime._fields))
    for row in found:
        known = isinstance(row.probe, str) and _RANKS.get(row.probe) == len(row.shape)
        _require(known and type(row.seconds) in (int, float) and 1e-9 <= row.seconds < 1e4, row)
    return found


def read_workspaces(rows: object) -> tuple[Workspace, ...]:
    found = tuple(Workspace(*values) for values in _rows(rows, Workspace._fields))
    for row in found:
        known = row.computes in ("output", "input", "weight") and len(row.shape) == 4
        sized = type(row.bytes) is int and 0 <= row.bytes < _LARGEST
        _require(known and sized and type(row.channels_last) is bool, row)
    return found


def _rows(rows: Any, keys: tuple[str, ...]) -> list[list[Any]]:
    _require(isinstance(rows, list), rows)
    for row in rows:
        _require(isinstance(row, dict) and row.keys() == set(keys), row)
        _require(row["precision"] in _PRECISIONS and isinstance(row["shape"], list), row)
        _require(all(type(n) is int and 0 < n < _LARGEST for n in row["shape"]), row)
    return [[tuple(row[key]) if key == "shape" else row[key] for key in keys] for row in rows]


def _require(condition: bool, row: object) -> None:
    if not condition:
        raise UsageError(
            f"{str(row)[:120]} is not a measurement. Run `trainprobe calibrate` again."
        )


def as_toml(table: Mapping[str, Any]) -> str:
    """JSON spells these strings, numbers and lists as TOML does."""
    lines = []
    for key, value in table.items():
        if isinstance(value, list):
            rows = (", ".join(f"{k} = {json.dumps(v)}" for k, v in row.items()) for row in value)
            lines += [f"{key} = [", *(f"  {{ {row} }}," for row in rows), "]"]
        else:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def workspace_share(
    gpu: Gpu, computes: str, precision: str, channels_last: bool, weight: tuple[int, ...]
) -> float | None:
    """Workspace bytes for each element of the operands, in the most similar layer measured."""
    similar = [
        row
        for row in gpu.workspaces
        if row[:3] == (computes, precision, channels_last) and weight[2:] == (row.shape[3],) * 2
    ]
    if not similar:
        return None
    nearest = min(similar, key=lambda row: abs(math.log(row.shape[1] ** 2 / math.prod(weight[:2]))))
    batch, channels, side, window = nearest.shape
    return nearest.bytes / (2 * batch * channels * side**2 + (channels * window) ** 2)
