"""`trainprobe report`."""

from typing import Annotated

from typer import Argument, Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.report.command import report


def command(
    result: Annotated[str, Argument(metavar="RESULT", hidden=True)],
    compare: Annotated[
        str | None, Option(metavar="FILE", help="Show what changed since this earlier result.")
    ] = None,
    json: str | None = options.output("json"),
    html: str | None = options.output("html"),
    markdown: str | None = options.output("markdown"),
    details: bool = options.details_option(),
) -> None:
    """Show a saved result again, write it as HTML or Markdown, or compare it with another.

    RESULT is a file that --json wrote.
    """
    writes = {"--json": json, "--html": html, "--markdown": markdown}
    delivery = Delivery(writes, {"RESULT": result, "--compare": compare}, details=details)
    opened = report(result, compare=compare)
    delivery.show(opened.blocks())
    delivery.save(opened)
