"""Any result, in any format."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from trainprobe.commands.batch.description import describe_batch
from trainprobe.commands.bench.description import describe_bench
from trainprobe.commands.calibrate.description import describe_calibration
from trainprobe.commands.check.description import describe_check
from trainprobe.commands.fit.description import describe_fit, describe_remedies
from trainprobe.commands.plan.description import describe_plan
from trainprobe.commands.report.description import describe_changes
from trainprobe.records.results import Result
from trainprobe.render import html, markdown, terminal
from trainprobe.render.blocks import Block, Heading

_DESCRIBERS: dict[str, Callable[[Any], Iterable[Block]]] = {
    "fit": lambda result: chain(describe_fit(result), describe_remedies(result)),
    "batch": describe_batch,
    "plan": describe_plan,
    "check": describe_check,
    "bench": describe_bench,
    "calibrate": describe_calibration,
    "report": describe_changes,
}


def describe(result: Result) -> list[Block]:
    return list(_DESCRIBERS[result.command](result))


def to_text(result: Result) -> str:
    return terminal.as_text(describe(result))


def to_markdown(result: Result) -> str:
    return markdown.as_markdown([Heading(_title(result)), *describe(result)])


def to_html(result: Result) -> str:
    versions = ", ".join(f"{name} {value}" for name, value in result.environment.items())
    return html.as_page(describe(result), _title(result), versions)


def to_html_fragment(result: Result) -> str:
    return html.as_fragment(describe(result))


def _title(result: Result) -> str:
    return f"trainprobe {result.command} {result.target}".strip()
