"""`trainprobe calibrate`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.calibrate.command import calibration_trial, destination, measure_into


def command(
    output: Annotated[str, Option(metavar="FILE", help="The .toml file to write.")] = "gpu.toml",
    device: options.Device = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    quick: Annotated[bool, Option("--quick", help="Take seconds, for rough figures.")] = False,
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
) -> None:
    """Measure this machine's GPU into a file that --gpu can simulate anywhere."""
    path, trial = destination(output, force), calibration_trial(device, quick)
    delivery = Delivery(json, html, markdown)
    with delivery.runner() as runner:
        result = measure_into(path, runner, trial, force)
    delivery.finish(result)
