"""`trainprobe report`."""

from typing import Annotated

from typer import Argument, Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.report.command import report


def command(
    result: Annotated[str, Argument(metavar="RESULT", help="A file that --json wrote.")],
    compare: Annotated[
        str | None, Option(metavar="FILE", help="Show what changed since this earlier result.")
    ] = None,
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
) -> None:
    """Show a saved result again, write it as HTML or Markdown, or compare it with another."""
    delivery = Delivery(json, html, markdown, reads={"RESULT": result, "--compare": compare})
    opened = report(result, compare=compare)
    delivery.show(opened.blocks())
    delivery.save(opened)
