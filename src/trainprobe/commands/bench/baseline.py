"""Reads the file that --compare names, which people and other tools may have written."""

import math
import os
from typing import Any

from trainprobe.commands.bench.regressions import Baseline, BaselineRow
from trainprobe.commands.describe.result import SCHEMA
from trainprobe.errors import UsageError
from trainprobe.records.modes import parse_mode
from trainprobe.userfiles import read_json

_FORM = '{"rows": [{"case": "conv64", "mode": "fp32", "batch_size": 1, "ms_per_batch": 0.42}]}'
_STEPS = (None, "inference", "training", "call")


def read_baseline(path: str | os.PathLike[str]) -> Baseline:
    """Raises UsageError."""
    data = read_json(path)
    data = {"rows": data} if isinstance(data, list) else data
    _check_kind(data, path)
    rows, warnings = [], []
    for number, entry in enumerate(data["rows"], start=1):
        try:
            row = _row(entry)
        except UsageError as error:  # another tool may have modes that we lack
            warnings.append(f"Row {number} of {path} is left out. {error}")
        except ValueError as error:
            raise UsageError(f"{path}, row {number}: {error}. The least is {_FORM}") from None
        else:
            if row is not None:
                rows.append(row)
            elif "status" not in entry:
                warnings.append(f"Row {number} of {path} has no time, and is left out.")
    if not rows:
        raise UsageError(" ".join([f"{path} has no timed row to compare with.", *warnings[:1]]))
    environment = data.get("environment")
    facts = environment.items() if isinstance(environment, dict) else ()
    target = data.get("target")
    return Baseline(
        rows,
        target if isinstance(target, str) else None,
        {key: str(value).strip() for key, value in facts if value not in (None, "")},
        warnings,
    )


def _check_kind(data: Any, path: object) -> None:
    if isinstance(data, dict):
        if (command := _word(data, "command")) not in (None, "bench"):
            raise UsageError(f"{path} is a result of {command}. --compare takes one of bench.")
        if _word(data, "schema") not in (None, str(SCHEMA), f"{SCHEMA}.0"):
            raise UsageError(
                f"{path} has schema {data['schema']}, and this trainprobe reads schema {SCHEMA}. "
                "Upgrade trainprobe."
            )
    if not isinstance(data, dict) or not isinstance(data.get("rows"), list):
        raise UsageError(f"{path} has no list of rows. The least is {_FORM}")


def _row(entry: Any) -> BaselineRow | None:
    """None for a row that has no time, such as one that ran out of memory."""
    if not isinstance(entry, dict):
        raise ValueError("it is not an object")
    for key in ("case", "mode"):
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise ValueError(f"{key} is missing, or is not text")
    size = _positive(entry.get("batch_size"), "batch_size")
    if not size.is_integer():
        raise ValueError(f"batch_size is {size}, not a whole number")
    if "ms_per_batch" not in entry and "ms_per_sample" not in entry:
        raise ValueError("ms_per_batch is missing")
    if entry.get("ms_per_batch") is not None:
        ms = _positive(entry["ms_per_batch"], "ms_per_batch")
    elif entry.get("ms_per_sample") is not None:
        ms = _positive(entry["ms_per_sample"], "ms_per_sample") * size
    else:
        return None
    if (step := _word(entry, "step")) not in _STEPS:
        raise ValueError(f"step is {step!r}, not inference, training or call")
    spread = _range(entry.get("ms_per_batch_range"), ms)
    mode, device, basis = parse_mode(entry["mode"]), _word(entry, "device"), _word(entry, "basis")
    return BaselineRow(entry["case"].strip(), mode, int(size), ms, spread, step, device, basis)


def _word(entry: dict[str, Any], key: str) -> str | None:
    return None if entry.get(key) is None else str(entry[key]).strip().lower() or None


def _positive(value: Any, key: str) -> float:
    if value is None:
        raise ValueError(f"{key} is missing")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 1e-12 < number < 1e15:
        raise ValueError(f"{key} is {str(value)[:40]!r}, not a number above zero")
    return number


def _range(value: Any, ms: float) -> tuple[float, float] | None:
    if value is None:
        return None
    if isinstance(value, list) and len(value) == 2:
        low, high = sorted(_positive(end, "ms_per_batch_range") for end in value)
        if low <= ms * (1 + 1e-6) and ms <= high * (1 + 1e-6):
            return low, high
    raise ValueError("ms_per_batch_range must be [low, high], around ms_per_batch")
