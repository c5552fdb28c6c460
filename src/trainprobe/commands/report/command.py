"""Opens a saved result, to show it again or to compare it with another."""

import json
import os
from typing import Any

from trainprobe.commands.batch.description import BatchResult
from trainprobe.commands.bench.description import BenchResult
from trainprobe.commands.calibrate.description import CalibrateResult
from trainprobe.commands.check.description import CheckResult
from trainprobe.commands.describe.result import SCHEMA, Result
from trainprobe.commands.fit.description import FitResult
from trainprobe.commands.plan.description import PlanResult
from trainprobe.commands.report.comparison import caveats, changes
from trainprobe.commands.report.description import ReportResult
from trainprobe.errors import UsageError
from trainprobe.records.decoding import Malformed, decode
from trainprobe.userfiles import read_text

Source = Result | str | os.PathLike[str]

_KINDS = {
    kind.command: kind
    for kind in (
        FitResult,
        BatchResult,
        PlanResult,
        CheckResult,
        BenchResult,
        CalibrateResult,
        ReportResult,
    )
}
_MOST_MIB = 64
_AGAIN = "Run the command again with --json."


def report(result: Source, *, compare: Source | None = None) -> Result:
    """The result saved in a file. With `compare`, what changed since that earlier one."""
    now = _opened(result)
    if compare is None:
        return now
    earlier = _opened(compare)
    if earlier.command != now.command or now.command in ("calibrate", "report"):
        raise UsageError(
            f"A result of {now.command} cannot be compared with one of {earlier.command}. "
            "Give two results of fit, batch, plan, check or bench."
        )
    return ReportResult(
        target=now.target,
        environment=now.environment,
        changes=changes(earlier, now),
        warnings=sorted(caveats(earlier, now)),
    )


def _opened(source: Source) -> Result:
    if isinstance(source, Result):
        return source
    data = _parsed(source)
    if not isinstance(data, dict) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise UsageError(f"{source} is not a trainprobe result: it has no schema. {_AGAIN}")
    if data["schema"] > SCHEMA:
        raise UsageError(
            f"{source} has schema {data['schema']}, and this trainprobe reads up to {SCHEMA}. "
            "Upgrade trainprobe."
        )
    if (kind := _KINDS.get(str(data.get("command")))) is None:
        raise UsageError(f"{source} is not a result of {', '.join(_KINDS)}. Check its command.")
    try:
        if data.get("results") == []:
            raise Malformed("results is empty")
        return decode(kind, data)
    except Malformed as error:
        raise UsageError(f"{source} is damaged: {error}. {_AGAIN}") from None


def _parsed(path: str | os.PathLike[str]) -> Any:
    text = read_text(path, "a result", _MOST_MIB)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is cut short or is not JSON ({error}). {_AGAIN}") from None
